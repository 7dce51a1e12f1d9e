// All of the dashboard's state, and every way in which it changes.
//
// Each address that is opened is one `visit`. Its answers, selection and open branches live on
// it, so none can reach another view. Each refresh is one `round` of requests, and starting a
// round aborts the one before, so an older answer never replaces a newer one.

import { readAddress, withQuery } from "./address.js";
import * as api from "./api.js";

const INTERVAL_MS = 2000;
const SHARED_MS = 3000;
const OLDEST_SHARED_MS = 45_000; // A slow read may begin before a write, and is then kept for 30 s.
const STALE_MS = 8000;
const NOTICE_MS = 5000;
const CHARACTERS_PER_MS = 50;
const CACHE_TIME_RATIO = 100;
const MAX_CACHE_MS = 60_000;

export const state = {
  visit: null, // The address, the page's `data` or `problem`, and the page's own fields.
  service: null, // What every page shows of the whole service.
  readAt: 0, // When that was read, by the browser's clock.
  drafts: new Map(), // What was typed into dialogs that were closed before they were sent.
  outage: null,
  signIn: null,
  dialog: null,
  notice: null,
  isFrozen: false,
  wroteAt: 0,
};

let app, timer, rereading, isStepping;
let round = new AbortController();
let presence = new AbortController();
let answers = new Map();

/** `parts` has `loadViewer(get)`, `loadService(viewer, get)`, `pageOf(visit, viewer)` and `draw()`. */
export function start(parts) {
  app = parts;
  addEventListener("popstate", followHistory);
  addEventListener("keydown", ({ key }) => (isStepping = key !== "Enter" && key !== "Tab"));
  addEventListener("keyup", () => (isStepping = false));
  document.addEventListener("visibilitychange", () => {
    stopAsking();
    answers.clear();
    if (!state.isFrozen || !state.visit.data) refresh();
  });
  setInterval(() => isStale() && !document.hidden && app.draw(), 1000);
  beginVisit();
}

/** Whether what is shown is older than an update would be, and so must show its age. */
export const isStale = () =>
  Boolean(state.service) && (Boolean(state.outage) || Date.now() - state.readAt > STALE_MS);

/** Whether the user has a permission. */
export const can = (permission) => state.service.viewer.can.includes(permission);

/** Sets fields of the state, or of one of its parts, and draws the page again. */
export function change(part, fields) {
  Object.assign(part, fields);
  app.draw();
}

// Moving between views

function followHistory() {
  if (location.hash !== state.visit.hash) beginVisit();
  else change(state, { dialog: null });
}

function beginVisit(kept) {
  stopAsking();
  answers = new Map([...answers].filter(([, answer]) => answer.until > Date.now()));
  const { page, id, hash, lastList } = state.visit ?? {};
  const past = { lastTask: id, lastList: page === "tasks" ? hash : lastList };
  const visit = { ...readAddress(), hash: location.hash, ...past, ...kept };
  change(state, { visit, dialog: null, notice: null });
  refresh();
}

/**
 * Opens an address in place of this one, or of the open dialog, so that Back does not return to
 * it. The new visit starts with the fields in `kept`.
 */
export function go(address, kept) {
  history.replaceState(null, "", address);
  beginVisit(kept);
}

/**
 * Opens the same page under other filters, so that Back returns to these. Keys that step through
 * one control's values, as in a list or a date, make one entry in the history between them.
 */
export function refine(address, kept) {
  const steppedIn = isStepping ? document.activeElement : null;
  const isSameStep =
    address === location.hash || (steppedIn && steppedIn === state.visit.steppedIn);
  history[isSameStep ? "replaceState" : "pushState"](null, "", address);
  beginVisit({ ...kept, steppedIn });
}

/** A dialog has an entry in the history, so that Back closes it. */
export function openDialog(dialog) {
  if (!state.dialog) history.pushState(null, "");
  change(state, { dialog });
}

/** The dialog stays until the history has moved, so nothing can be opened in between. */
export function closeDialog() {
  if (!state.dialog || state.dialog.isClosing) return;
  state.dialog.isClosing = true;
  history.back();
}

// Reading

/** Aborts when the view is left, hidden or frozen. A stream lasts this long. */
export const whileWatched = () => presence.signal;

function stopAsking() {
  clearTimeout(timer);
  round.abort();
  presence.abort();
  presence = new AbortController();
}

export async function refresh() {
  clearTimeout(timer);
  round.abort();
  if (document.hidden) return;
  const { signal } = (round = new AbortController());
  const { visit } = state;
  const get = reader(signal);
  const viewer = app.loadViewer(get);
  const [service, page] = await Promise.allSettled([
    viewer.then((its) => app.loadService(its, get)),
    viewer.then((its) => app.pageOf(visit, its).load(visit, get, its)),
  ]);
  if (signal.aborted) return;

  const problem = service.reason ?? page.reason;
  if (problem && !(problem instanceof api.Problem)) reportError(problem);
  if (problem?.type === "needs-token") {
    return signOut(api.token.get() && "The service did not accept that token.");
  }
  if (problem?.type === "needs-sign-in") return signOut(problem.message);
  // A bad filter or an unknown task is its own page's to report.
  const outage = service.reason ?? (problem?.isOutage ? problem : null);
  const { loadLater, isHeld } = service.value ? app.pageOf(visit, service.value.viewer) : {};
  if (!outage || !state.service)
    Object.assign(state, { service: service.value, readAt: Date.now() });
  if (!outage) {
    const data = isHeld?.(visit) ? { ...visit.data, isHeld: true } : page.value;
    Object.assign(visit, { data, problem });
    if (state.notice?.until < Date.now()) state.notice = null;
  }
  change(state, { outage, signIn: null });

  if (loadLater && !problem) {
    const later = await loadLater(visit, get).catch(() => null); // The page is of use without it.
    if (signal.aborted) return;
    change(visit, { later });
  }
  if (!state.isFrozen) timer = setTimeout(refresh, INTERVAL_MS);
}

/**
 * Makes a round's `get`. An answer is reused for `keep` milliseconds, for longer if it is large,
 * and for longer if it `isCostly` and was slow. `exact` gives its `text` beside its `value`.
 */
function reader(signal) {
  return async (path, query, { keep = 0, isCostly = false, exact = false } = {}) => {
    const address = withQuery(path, query);
    let answer = answers.get(address);
    if (!(answer?.until > Date.now())) {
      const asked = Date.now();
      const text = await api.read(address, signal);
      signal.throwIfAborted();
      const forCost = isCostly
        ? Math.min(MAX_CACHE_MS, (Date.now() - asked) * CACHE_TIME_RATIO)
        : 0;
      const until = Date.now() + Math.max(keep, forCost, text.length / CHARACTERS_PER_MS);
      const value = text === answer?.text ? answer.value : JSON.parse(text);
      answers.set(address, (answer = { text, value, until }));
    }
    return exact ? answer : answer.value;
  };
}

/** The service shares these answers among its viewers, which must not hide this viewer's action. */
export function getShared(get, path, query) {
  return get(path, { ...query, fresh: needsFresh() }, { keep: SHARED_MS });
}

export const needsFresh = () => Date.now() - state.wroteAt < OLDEST_SHARED_MS || null;

export function toggleFrozen() {
  stopAsking();
  change(state, { isFrozen: !state.isFrozen });
  if (!state.isFrozen || !state.visit.data) refresh();
}

// Writing

export const write = (path, body, how) => api.write(path, body, how).finally(readAgain);

/** Whatever came of a write, every answer from before it is out of date. */
export function readAgain() {
  answers.clear();
  state.wroteAt = Date.now();
  rereading = refresh();
}

/** Shows what an action did. Unless it `stays`, it goes once the service has answered again. */
export function notify(text, { isProblem = false, stays = false } = {}) {
  if (state.signIn) return;
  change(state, { notice: { text, isProblem, until: stays ? Infinity : Date.now() + NOTICE_MS } });
}

/** Runs an action that needs no dialog, and may return words for a notice. `key` names it. */
export async function act(key, action) {
  const { visit } = state;
  change(visit, { acting: new Set(visit.acting).add(key) });
  try {
    const words = await action();
    if (words) notify(words);
  } catch (problem) {
    const doubt = problem.isUncertain ? " The change may or may not have been stored." : "";
    notify(problem.message + doubt, { isProblem: true, stays: !problem.isOutage });
  }
  await rereading; // Until then, its button would offer what has just been done.
  visit.acting.delete(key);
  app.draw();
}

// The token

export function signIn(token) {
  api.token.set(token);
  change(state.signIn, { isBusy: true, problem: null });
  refresh();
}

/** Forgets the token, and everything that was read with it. */
export function signOut(problem) {
  api.token.forget();
  stopAsking();
  answers.clear();
  state.drafts.clear();
  const visit = { ...readAddress(), hash: location.hash };
  const nothing = { service: null, outage: null, dialog: null, notice: null };
  change(state, { ...nothing, visit, signIn: { problem } });
}
