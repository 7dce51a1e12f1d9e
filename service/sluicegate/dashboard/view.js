// What the user is looking at. It lives in the address, so links, reload and Back all work.

/** `cursors` is the trail of pages that led here, joined by commas. */
export function currentView() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { state: "", kind: "", cursors: "", task: "", ...given };
}

export function linkTo(changes) {
  const entries = Object.entries({ ...currentView(), ...changes }).filter(([, value]) => value);
  return `#?${new URLSearchParams(entries)}`; // a bare # would scroll to the top
}

export function go(changes) {
  location.hash = linkTo(changes);
}
