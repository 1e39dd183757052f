// The Jobs page arrives in parts. This starts the usual scripts without waiting for the last, so
// that the page can say "Offline" in the middle of a search.
import "./duly.js";
import { connection, pause } from "./duly-connection.js";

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
