// The live list of tasks, with its filters and pages.
// Its rows move under the pointer, so Cancel and Retry are in the task's panel, not here.

import * as api from "./api.js";
import {
  fill,
  fromTemplate,
  isInUse,
  onPress,
  setEnabled,
  syncChildren,
  syncOptions,
} from "./dom.js";
import { count, span } from "./format.js";
import { showProgress } from "./progress.js";
import { currentView, go, linkTo } from "./view.js";
import { detail } from "./wording.js";

const PAGE_SIZE = 25;

const root = document.getElementById("tasks");
const rows = root.querySelector("tbody");
const form = root.querySelector("form");
const { newer, older } = root.querySelector("nav").children;
let nextCursor = null;

const trail = (view) => view.cursors.split(",").filter(Boolean);

export function loadPage(view) {
  const { state, kind } = view;
  return api.page({ state, kind, cursor: trail(view).at(-1) ?? "", limit: PAGE_SIZE });
}

/** `page` is what `loadPage` gave, or its problem. */
export function showList(page, overview, view) {
  const { tasks = [], next_cursor = null } = page;
  const depth = trail(view).length;
  nextCursor = next_cursor;
  syncChildren(rows, tasks, {
    key: (task) => `${task.accepted_at} ${task.id}`,
    create: () => fromTemplate("task-row"),
    update: (row, task) => showRow(row, task, overview.now, view),
    remove: removeUnlessInUse,
  });
  showFilters(overview, view);
  const none = view.state || view.kind || depth ? "No tasks match." : "No tasks yet.";
  fill(root, {
    total: count(total(overview, view)),
    page: `Page ${depth + 1}`,
    empty: tasks.length ? "" : (page.message ?? none),
  });
  setEnabled(newer, depth > 0);
  setEnabled(older, nextCursor !== null);
}

export function focusRow(id) {
  const link = [...rows.querySelectorAll("a")].find((each) => each.textContent === id);
  (link ?? root.querySelector("h2")).focus();
}

function showRow(row, task, now, view) {
  const { id, kind, state } = task;
  fill(row, { id, kind, state, detail: detail(task, now), age: span(task.accepted_at, now) });
  row.dataset.state = state;
  row.querySelector("a").href = linkTo({ task: id });
  row.querySelector("a").ariaCurrent = String(id === view.task);
  showProgress(row.querySelector("progress"), task);
}

// A row that stays gets no more news, so it stops claiming a state.
function removeUnlessInUse(row) {
  if (!isInUse(row)) return row.remove();
  fill(row, { state: "", detail: "No longer in this list", age: "" });
  delete row.dataset.state;
  row.querySelector("progress").hidden = true;
}

function showFilters({ counts, kinds }, view) {
  const offer = (select, everything, names, chosen) => {
    const values = [...new Set(["", ...names, chosen])];
    syncOptions(
      select,
      values.map((value) => [value, value || everything]),
    );
    if (select.value !== chosen) select.value = chosen;
  };
  offer(form.elements.state, "All states", Object.keys(counts), view.state);
  offer(
    form.elements.kind,
    "All kinds",
    kinds.map(({ name }) => name),
    view.kind,
  );
}

function total(overview, { state, kind }) {
  const { counts = {} } = kind
    ? (overview.kinds.find(({ name }) => name === kind) ?? {})
    : overview;
  return state ? (counts[state] ?? 0) : Object.values(counts).reduce((sum, n) => sum + n, 0);
}

for (const select of form.querySelectorAll("select")) {
  select.addEventListener("change", () => go({ [select.name]: select.value, cursors: "" }));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  go({ task: form.elements.task.value.trim() });
});

onPress(newer, () => go({ cursors: trail(currentView()).slice(0, -1).join() }));
onPress(older, () => {
  setEnabled(older, false); // until the next page has brought its own cursor
  go({ cursors: [...trail(currentView()), nextCursor].join() });
});

rows.addEventListener("click", ({ target }) => {
  if (!target.closest("a") && getSelection().isCollapsed) {
    target.closest("tr")?.querySelector("a").click();
  }
});

rows.addEventListener("keydown", (event) => {
  const row = event.target.closest("tr");
  const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[
    event.key
  ];
  if (!next) return;
  event.preventDefault();
  next.querySelector("a").focus();
});
