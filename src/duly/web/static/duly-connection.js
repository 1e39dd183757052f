// Whether the server and its store answer, and what time it is by the store's clock.

const INTERVAL = 2000;
const PATIENCE = 3000;
const GIVE_UP = 10_000; // By then a server that waits for a hung store has said so.
const { base, readAt } = document.querySelector("main").dataset;
let reading = read(Number(readAt));

// `trouble` is null, or a state to show with its cause.
export const connection = { trouble: null };

// The browser's own clock may be wrong, so it only measures how long ago the store's was read.
export function storeTime() {
  // The monotonic clock stops while a laptop sleeps, and the wall clock can be set back.
  const elapsed = Math.max(performance.now() - reading.monotonic, Date.now() - reading.wall);
  return reading.store + elapsed / 1000;
}

function read(store) {
  return { store, monotonic: performance.now(), wall: Date.now() };
}

export const offline = (cause) => ({ state: "Offline", cause });
export const UNREACHABLE = offline("The dashboard's server can't be reached.");

export function troubleOf(response, message) {
  if ([401, 403].includes(response.status) || response.redirected) {
    return { state: "Signed out", cause: "Reload the page to sign in again." };
  }
  return offline(message || `The dashboard's server answered with status ${response.status}.`);
}

// An address with a user and password in it can't be fetched, so this starts from the origin.
export const apiUrl = (path) => `${location.origin}${base}/api${path}`;

async function ping() {
  const silence = offline("The dashboard's server, or its store, is not answering.");
  const timer = setTimeout(() => (connection.trouble ??= silence), PATIENCE);
  try {
    const response = await fetch(apiUrl("/ping"), { signal: AbortSignal.timeout(GIVE_UP) });
    const { now, error } = await response.json().catch(() => ({}));
    if (now) reading = read(now);
    connection.trouble = now ? null : troubleOf(response, error && `The store is down. ${error}`);
  } catch (error) {
    connection.trouble = error.name === "TimeoutError" ? silence : UNREACHABLE;
  }
  clearTimeout(timer);
}

// Resolves after that long, or sooner if the page comes back into view.
export function pause(milliseconds) {
  return new Promise((done) => {
    const wake = () => done(document.removeEventListener("visibilitychange", wake));
    document.addEventListener("visibilitychange", wake);
    setTimeout(wake, milliseconds);
  });
}

export async function watchConnection() {
  for (;;) {
    if (!document.hidden) await ping();
    await pause(INTERVAL);
  }
}
