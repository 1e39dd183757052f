// Rows move as the page refreshes. This keeps a press from landing on a button that has just
// taken the place of the one that was meant.
import { tell } from "./duly-notices.js";

const REACTION_TIME = 1000;
const BUTTONS = "main form[method=post] button";
let pointer = null; // Where the mouse last moved to.
let aim = null; // What it was moved onto, until it is pressed.
let isDown = false;

export const isPressing = () => isDown;

// What pressing or following it does. This stays the same from one refresh to the next.
export function purposeOf(control) {
  const target = control.form?.getAttribute("action") ?? control.getAttribute("href");
  return `${target} ${control.getAttribute("aria-label") ?? control.textContent}`;
}

export const isOffered = (purpose) => buttons().some((button) => purposeOf(button) === purpose);

// Runs `change`, and then briefly disables each button that stands where another one stood.
// After the reader's own action, a new button in the same row is no surprise.
export function whileRowsMove(change, isAsked) {
  const before = visibleButtons();
  change();
  for (const { button, purpose, row, box } of visibleButtons()) {
    const isOther = (old) => old.purpose !== purpose && !(isAsked && old.row === row);
    if (before.some((old) => isOther(old) && overlap(old.box, box))) {
      button.setAttribute("aria-disabled", "true");
      setTimeout(() => button.removeAttribute("aria-disabled"), REACTION_TIME);
    }
  }
}

export function guardPresses() {
  addEventListener("pointerdown", (event) => (isDown = event.button === 0));
  for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => (isDown = false));
  addEventListener("pointermove", takeAim);
  addEventListener("wheel", () => (aim = null), { passive: true });
  addEventListener("click", checkPress, true);
}

function takeAim({ clientX: x, clientY: y, target, pointerType }) {
  // Neither a hand's tremor nor a row that slides under a resting mouse is a new aim.
  if (pointerType !== "mouse" || (pointer && Math.hypot(x - pointer.x, y - pointer.y) < 4)) return;
  const button = target.closest?.(BUTTONS);
  pointer = { x, y };
  aim = button && purposeOf(button);
}

function checkPress(event) {
  const button = event.target.closest?.(BUTTONS);
  const meant = aim;
  aim = null;
  if (!button || !event.detail) return; // A key presses what has the focus, wherever that has moved.
  if (event.detail > 1) return event.preventDefault(); // The first click may have removed a row.
  if (button.hasAttribute("aria-disabled") || (meant && meant !== purposeOf(button))) {
    event.preventDefault();
    tell("The page changed under your pointer, so nothing was done. Check, and press again.", "critical");
  }
}

const buttons = () => [...document.querySelectorAll(BUTTONS)];

function visibleButtons() {
  return buttons()
    .map((button) => ({
      button,
      purpose: purposeOf(button),
      row: button.closest("[data-key]"),
      box: button.getBoundingClientRect(),
    }))
    .filter(({ box }) => box.width && box.bottom > 0 && box.top < innerHeight);
}

const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
