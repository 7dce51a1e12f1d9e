// When to ask the service again: a second after the last answer, unless paused or out of sight.

const INTERVAL_MS = 1000;

let load, show, timer;
let latest = 0;
let paused = false;

export const isPaused = () => paused;

/** `show` gets what `load` gave, and returns whether to go on. */
export function startPolling(steps) {
  ({ load, show } = steps);
  document.addEventListener("visibilitychange", refreshIfWatched);
  refresh();
}

export function togglePause() {
  paused = !paused;
  refresh();
}

/** Asks now. An answer that was already on its way is older, and is dropped. */
export async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const loaded = await load();
  if (turn === latest && show(loaded)) timer = setTimeout(refreshIfWatched, INTERVAL_MS);
}

function refreshIfWatched() {
  if (!paused && !document.hidden) refresh();
}
