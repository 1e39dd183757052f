// The Jobs page arrives in parts. This starts the usual scripts without waiting for the last, so
// that the page can say "Offline" in the middle of a search.

// An async script can run before the body is parsed, and the others need <main> as they load.
while (!document.querySelector("main")) await new Promise((resume) => setTimeout(resume, 10));
await import("./duly.js");
const { connection, pause } = await import("./duly-connection.js");

// Chromium gives no sign that a page was cut off, so an outage has to stand for one.
while (!document.querySelector(".outcome")) {
  const line = document.querySelector(".searching");
  if (line && connection.trouble) {
    line.textContent = "The search was interrupted. Reload the page if it does not go on.";
    line.classList.replace("quiet", "bad");
    break;
  }
  await pause(250);
}
