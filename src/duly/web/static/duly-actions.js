// Sends a form to the API, so that the reader stays on the page whatever the answer is.
import { apiUrl, connection, pause } from "./duly-connection.js";
import { dismiss, tell, tellOnNextPage } from "./duly-notices.js";
import { isOffered, purposeOf } from "./duly-presses.js";
import { refresh } from "./duly-refresh.js";

const SLOW = 1000;
const UNKNOWN = "It is unknown whether the change was made. Check before you try again.";
const { base } = document.querySelector("main").dataset;
const inFlight = new WeakSet();
let last = null; // The last change that was made, while its notice may be showing.

export function submitInPlace() {
  addEventListener("submit", async (event) => {
    const { target: form, submitter } = event;
    if (form.getAttribute("method") !== "post" || event.defaultPrevented) return;
    event.preventDefault();
    if (inFlight.has(form)) return;
    inFlight.add(form);
    await submit(form, submitter).finally(() => inFlight.delete(form));
  });
  document.addEventListener("duly:refreshed", forgetIfUndone);
}

async function submit(form, submitter) {
  const fields = new URLSearchParams(new FormData(form, submitter));
  const purpose = submitter && purposeOf(submitter);
  const path = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  last = null;
  dismiss();
  const waiting = setInterval(() => {
    if (connection.trouble) tell(`There is no answer yet. ${UNKNOWN}`, "critical");
    else tell("Working…", "running");
  }, SLOW);
  const answer = await post(path.slice(base.length), fields);
  clearInterval(waiting);
  markField(form, answer);
  if (answer.error) {
    if (answer.isOutdated) await catchUp();
    return tell(answer.error, "critical");
  }
  const back = new URL(`${location.origin}${base}/${(fields.get("back") ?? "").replace(/^[/\\]+/, "")}`);
  if (fields.get("back") !== fields.get("origin") && back.href !== location.href) {
    tellOnNextPage(answer.message);
    return location.assign(back);
  }
  for (const field of form.querySelectorAll("input:not([type=hidden]), textarea")) {
    if (field.value === fields.get(field.name)) field.defaultValue = field.value; // No longer an edit.
  }
  form.closest("details.ask")?.removeAttribute("open");
  await catchUp();
  tell(answer.message, "done");
  last = { purpose, wasGone: !isOffered(purpose) };
}

// The page should agree with a message by the time that it shows, unless the page is slow.
const catchUp = () => Promise.race([refresh({ isAsked: true }), pause(3 * SLOW)]);

async function post(path, body) {
  let response;
  try {
    response = await fetch(apiUrl(path), { method: "POST", body });
  } catch {
    return { error: `The dashboard's server can't be reached. ${UNKNOWN}` };
  }
  const answer = await response.json().catch(() => ({}));
  if (answer.message || answer.error) return { ...answer, isOutdated: [404, 409].includes(response.status) };
  return { error: `The dashboard's server answered with status ${response.status}. ${UNKNOWN}` };
}

function markField(form, { field, error }) {
  for (const place of form.querySelectorAll("[data-field]")) {
    const input = form.elements.namedItem(place.dataset.field);
    const isWrong = place.dataset.field === field;
    place.textContent = isWrong ? error : "";
    input.ariaInvalid = isWrong ? "true" : null;
    if (!isWrong) continue;
    input.focus();
    place.scrollIntoView({ block: "nearest" });
  }
}

// A button that went away and is back, like Pause after a resume, means that the change was undone.
function forgetIfUndone() {
  if (last && !isOffered(last.purpose)) {
    last.wasGone = true;
  } else if (last?.wasGone) {
    last = null;
    dismiss();
  }
}
