// The message that says what an action did.

const SHOWN_FOR = 12_000; // A success describes a moment, so it goes. An error stays.
const CARRIED = "duly-notice";
const box = document.getElementById("notice");
let timer;

// `tone` is "done", "critical" for an error, or "running".
export function tell(message, tone) {
  box.dataset.is = tone;
  box.hidden = false;
  box.querySelector("p").textContent = message;
  clearTimeout(timer);
  if (tone === "done") timer = setTimeout(dismiss, SHOWN_FOR);
}

export function dismiss() {
  box.hidden = true;
  box.querySelector("p").textContent = "";
}

export function tellOnNextPage(message) {
  sessionStorage.setItem(CARRIED, message);
}

// Takes over a message that came with the page.
export function adoptNotice() {
  const carried = sessionStorage.getItem(CARRIED);
  sessionStorage.removeItem(CARRIED);
  if (carried) tell(carried, "done");
  else if (!box.hidden) tell(box.querySelector("p").textContent, box.dataset.is);
  box.querySelector("button").onclick = dismiss;
  addEventListener("pagehide", dismiss); // Or the Back button would bring it back.
}
