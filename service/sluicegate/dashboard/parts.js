// The small pieces that every page is made of.

import { link, taskLink } from "./address.js";
import { h } from "./dom.js";
import { count, moment, relative } from "./format.js";
import { act, isStale, refine, state } from "./state.js";

const ICONS = {
  overview: "M3 12h4l3-8 4 16 3-8h4",
  tasks: "M9 6h12M9 12h12M9 18h12M4 6h.5M4 12h.5M4 18h.5",
  failures: "M12 4 2.5 20h19zM12 10v4M12 17v.2",
  kinds: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  groups: "m12 3 9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5",
  quotas: "M4 18a9 9 0 1 1 16 0M12 14l4-5",
  schedules: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M12 7v5l3 2",
  nodes: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5h.2M8 16.5h.2",
  pause: "M9 6v12M15 6v12",
  check: "m5 12.5 4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6 6 18",
  next: "m9 6 6 6-6 6",
  plus: "M12 5v14M5 12h14",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

/** `look` is a class. Without `onclick` it is off, but not `disabled`, which would drop focus. */
export function button(label, onclick, { look, ...props } = {}) {
  const key = typeof label === "string" && label; // So focus never passes to another action.
  const all = { key, type: "button", class: look, onclick: onclick || null, ...props };
  return h("button", { ...all, "aria-disabled": !onclick && "true" }, label);
}

/** A button for an action that needs no dialog. It is busy until the page shows the outcome. */
export function actionButton(key, label, action, props) {
  const isBusy = state.visit.acting?.has(key);
  const onclick = action && !isBusy && (() => act(key, action));
  return button(isBusy ? "Working…" : label, onclick, { key, ...props });
}

export function pauseButton(name, isPaused, toggle) {
  const label = isPaused ? "Resume" : "Pause";
  return actionButton(`pause ${name}`, label, toggle, { look: isPaused && "primary" });
}

export const callout = (tone, words, ...controls) =>
  h("div.callout", { "data-tone": tone }, h("span", words), h("div.controls", controls));

/** A `tone` is a state, or one of good, warn and bad. */
export const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);

export const isHeld = (task) => task.waiting?.reason === "code";

/** A held task is Queued or Running, but in that state's colour it would look well. */
export const stateBadge = (task) => (isHeld(task) ? badge("Held", "bad") : badge(task.state));

/** A name that a user chose. It is whole, and it cannot turn the text around it. */
export const named = (text) => h("bdi.name", text);
export const taskAnchor = (id) => h("a", { href: taskLink(id) }, named(id));
export const quiet = (...content) => h("span.quiet", content);
export const empty = (...content) => h("p.empty", content);

/** The store's time. While no update comes, the browser's clock carries it on. */
export function now() {
  const { service, readAt } = state;
  if (!isStale()) return service.now;
  return new Date(Date.parse(service.now) + Date.now() - readAt).toISOString();
}

export const ago = (time) => h("time", { title: moment(time) }, relative(time, now()));
export const exactly = (time) => [h("time", moment(time)), h("small", relative(time, now()))];

/** The overview's `counts` and `waiting`, of one kind or of all. */
export function countsOf(kind) {
  const { overview } = state.service;
  return kind ? (overview.kinds.find(({ name }) => name === kind) ?? {}) : overview;
}

/** A count that leads to the tasks that it counts. */
export function countAnchor(number, filters) {
  if (!number) return quiet("0");
  const href = link("tasks", { ...filters, children: true });
  return h("a.count", { href, "data-tone": filters.state }, count(number));
}

export function meter(fraction, label, tone) {
  return h("progress", { value: Math.min(1, fraction), "aria-label": label, "data-tone": tone });
}

/** Only for work that is going on: beside a wait for a signal, a full bar would say "done". */
export function progressBar({ progress, done, waiting, state }) {
  const isMoving =
    progress && !done && state !== "Cancelling" && (!waiting || waiting.reason === "children");
  return isMoving && meter(progress.fraction, "Progress", state);
}

export function heading(title, ...controls) {
  return h("header.heading", h("h1", { tabindex: -1 }, title), h("div.controls", controls));
}

export function card(title, controls, ...content) {
  const header = h("header", h("h2", title), h("div.controls", controls));
  return h("section.card", { key: title, "aria-label": title }, header, content);
}

/** Links that choose one of several views. Each is a label, an address and whether it is shown. */
export function tabs(label, choices) {
  const tab = ([content, href, isCurrent]) =>
    h("a", { href, "aria-current": isCurrent && "true" }, content);
  return h("nav.tabs", { "aria-label": label }, choices.map(tab));
}

/** `columns` are a heading, a class and a function of the row. A phone shows rows as cards. */
export function table(rows, key, columns) {
  const cell = (row, [label, look, content]) =>
    h("td", { class: look, "data-label": label }, content(row));
  const head = columns.map(([label, look]) => h("th", { class: look, scope: "col" }, label));
  const line = (row) =>
    h(
      "tr",
      { key: key(row) },
      columns.map((column) => cell(row, column)),
    );
  const body = h("tbody", { "data-steady": true }, rows.map(line));
  return h("table.table", h("thead", h("tr", head)), body);
}

/** The address keeps the cursor of each page so far, so a cursor belongs to its filters. */
const trailOf = (query) => query.cursors?.split("\n") ?? []; // No cursor has a line break.
export const cursorOf = ({ query }) => trailOf(query).at(-1);

export function pager({ page, query }, nextCursor, [back, on] = ["Previous", "Next"]) {
  const trail = trailOf(query);
  const turn = (label, cursors) => {
    const href = cursors && link(page, { ...query, cursors: cursors.join("\n") });
    return h("a.button", { href, role: "link", "aria-disabled": !href && "true" }, label);
  };
  if (!trail.length && !nextCursor) return null;
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    quiet(`Page ${trail.length + 1}`),
    turn(back, trail.length > 0 && trail.slice(0, -1)),
    turn(on, nextCursor && [...trail, nextCursor]),
  );
}

export function field(label, control, hint) {
  return h(
    "div.field",
    { key: label },
    h("label", h("span", label), control),
    hint && h("small", hint),
  );
}

export const input = (name, props) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...props });

/** `choices` are pairs of a value and its label. A value that is not among them is added. */
export function select(name, value = "", choices, props) {
  const all = choices.some(([each]) => each === value) ? choices : [...choices, [value, value]];
  const option = ([each, label]) => h("option", { key: each, value: each }, label);
  return h("select", { name, value, ...props }, all.map(option));
}

/** A box whose text is the address's `search`. */
export function searchBox({ page, query }, label) {
  const value = query.search ?? "";
  const apply = ({ target }) => {
    const search = target.value.trim();
    if (search !== value) refine(link(page, { ...query, cursors: null, search }));
  };
  // Its clearing button, and Escape, fire no `change`.
  const events = { onchange: apply, oninput: (event) => event.target.value || apply(event) };
  const props = { type: "search", placeholder: `${label}…`, "aria-label": label };
  return input("search", { value, ...props, ...events });
}

export function kindSelect(value, props) {
  const kinds = state.service.kinds.map(({ name }) => [name, name]);
  return select("kind", value, [["", "All kinds"], ...kinds], props);
}
