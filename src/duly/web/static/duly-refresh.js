// Keeps the page fresh, shows how old it is, and greys it when it can't be trusted.
import { UNREACHABLE, connection, offline, pause, storeTime, troubleOf, watchConnection } from "./duly-connection.js";
import { patchChildren } from "./duly-patch.js";
import { isPressing, purposeOf, whileRowsMove } from "./duly-presses.js";

const INTERVAL = 2000;
const STALE_AFTER = 8; // Seconds, for a page that is quick to make.
const GIVE_UP = 30_000;
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone ?? "UTC";
const main = document.querySelector("main");
const [toggle, age, outage] = ["live", "age", "outage"].map((id) => document.getElementById(id));
let isOn = sessionStorage.getItem("duly-live") !== "off";
let title = document.title;
let failure = null; // Why the last refresh failed.
let cost = 0; // How many seconds the page takes to make.
let latest = null; // The refresh in flight.

const isLive = () => "live" in main.dataset;
const isSelecting = () => !getSelection().isCollapsed && main.contains(getSelection().anchorNode);
const mayRefresh = () => isLive() && isOn && !isSelecting();

// After the reader's own action it goes ahead even on a page that is paused.
export async function refresh({ isAsked = false } = {}) {
  latest?.abort(); // An older answer must not overwrite this one.
  const request = (latest = new AbortController());
  const began = performance.now();
  const timer = setTimeout(() => request.abort(), GIVE_UP);
  try {
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { headers: { "X-Duly-Zone": ZONE }, signal: request.signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    failure = failureOf(response, page);
    // One that waited out an outage says nothing of what the page costs.
    if (!failure && outage.hidden) cost = (performance.now() - began) / 1000;
    // An error page lacks the style sheets and scripts of the page that it stood in for.
    if (!failure && !main.dataset.readAt) location.reload();
    else if (!failure && (isAsked || (mayRefresh() && !isPressing()))) apply(page, isAsked);
  } catch (error) {
    if (request !== latest) return;
    failure = error.name === "AbortError" ? offline("This page got no answer in time.") : UNREACHABLE;
    if (!(error instanceof TypeError || error instanceof DOMException)) throw error;
  } finally {
    clearTimeout(timer);
  }
  showState();
}

function failureOf(response, page) {
  if (response.ok && page.querySelector("main[data-read-at]")) return null;
  const message = page.getElementById("problem")?.textContent;
  if (response.status === 404) return { state: "Gone", cause: message ?? "" };
  return troubleOf(response, message);
}

function apply(page, isAsked) {
  const fresh = page.querySelector("main");
  const focused = main.contains(document.activeElement) ? document.activeElement : null;
  const purpose = focused && purposeOf(focused);
  const row = focused?.closest("[data-key]");
  whileRowsMove(() => patchChildren(main, fresh), isAsked);
  if (focused) restoreFocus(focused, purpose, isAsked && row);
  main.toggleAttribute("data-live", "live" in fresh.dataset);
  Object.assign(main.dataset, fresh.dataset);
  title = page.title;
  document.dispatchEvent(new Event("duly:refreshed"));
}

// Focus follows a button to its new row. It never stays on one that now does something else.
function restoreFocus(focused, purpose, row) {
  const isSame = (control) => control.isConnected && purposeOf(control) === purpose;
  const target =
    (focused.matches("button") ? isSame(focused) : focused.isConnected) ? focused
    : [...main.querySelectorAll("a, button")].find(isSame) ?? (row?.isConnected && row.querySelector("button"));
  if (target !== document.activeElement) (target || main).focus({ preventScroll: true });
}

function showState() {
  const seconds = Math.max(0, storeTime() - Number(main.dataset.readAt));
  const trouble = connection.trouble ?? failure;
  const isBehind = mayRefresh() && seconds > STALE_AFTER + 3 * cost;
  const state =
    trouble?.state ??
    (!isLive() ? "Snapshot" : !isOn ? "Paused" : isSelecting() ? "Held still" : isBehind ? "Stale" : "Live");
  const hasData = !Number.isNaN(seconds);
  toggle.hidden = !(hasData || trouble);
  toggle.dataset.state = state;
  toggle.disabled = !isLive();
  toggle.setAttribute("aria-pressed", isOn);
  setText(toggle, state);
  setText(age, hasData ? `${spell(seconds)} ago` : "");
  outage.hidden = !(trouble && hasData);
  setText(outage, outage.hidden ? "" : `${trouble.cause} What this page shows is out of date.`);
  const isStale = hasData && Boolean(trouble || isBehind);
  main.classList.toggle("stale", isStale);
  for (const claim of main.querySelectorAll("[data-stale]")) {
    if (isStale) claim.dataset.fresh ??= claim.textContent;
    if (claim.dataset.fresh) setText(claim, isStale ? claim.dataset.stale : claim.dataset.fresh);
  }
  document.title = trouble ? `${state} · ${title}` : title;
}

// A screen reader would announce even the same text again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function spell(seconds) {
  const [length, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

export async function keepFresh() {
  toggle.onclick = () => {
    isOn = !isOn;
    sessionStorage.setItem("duly-live", isOn ? "on" : "off");
    showState();
    if (isOn) refresh();
  };
  age.title = "The age of what this page shows";
  if (!main.dataset.readAt && isLive()) failure = offline("");
  showState();
  setInterval(showState, 250);
  document.addEventListener("visibilitychange", showState);
  watchConnection();
  // A page that is sent in parts may still be arriving.
  if (document.readyState === "loading") await new Promise((done) => addEventListener("DOMContentLoaded", done));
  cost = (performance.getEntriesByType("navigation")[0]?.responseEnd ?? 0) / 1000;
  // The first page that a browser sees is in UTC.
  if (main.dataset.zone !== ZONE && mayRefresh()) await refresh();
  for (;;) {
    await pause(failure ? INTERVAL : Math.max(INTERVAL, 2000 * cost));
    if (!document.hidden && (mayRefresh() || failure)) await refresh();
  }
}
