// The list of tasks, with its filters, counts, pages and selection.

import { taskLink } from "../address.js";
import { isAimedAt } from "../aim.js";
import { ACTIONS, confirmChosen, confirmMatching } from "../bulk.js";
import { h } from "../dom.js";
import { filterForm, refined } from "../filters.js";
import { capitalised, count, joined, moment, relative, sum } from "../format.js";
import {
  button,
  countsOf,
  cursorOf,
  empty,
  heading,
  named,
  now,
  pager,
  progressBar,
  quiet,
  stateBadge,
  tabs,
} from "../parts.js";
import { can, change, go, refresh, state } from "../state.js";
import { STATES, standing } from "../wording.js";

const PAGE_SIZE = 50;
const SEARCHES_AT_A_TIME = 5;
const MOST_COUNTED = 10_000;

export const tasks = { title: "Tasks", load, loadLater: loadCounts, isHeld, draw };

function filtersOf({ query: { cursors, children, ...filters } }) {
  if (filters.state) filters.state = capitalised(filters.state.toLowerCase());
  return filters;
}

const showsRoots = ({ query }) => query.children !== "true" && !query.parent;

/** Rows must not move while someone chooses among them, or copies from them. */
function isHeld({ selected, data }) {
  const rows = document.querySelector(".list");
  if (!data || !rows) return false;
  const words = getSelection();
  const isCopying = !words.isCollapsed && rows.contains(words.anchorNode);
  return selected?.size > 0 || isCopying || isAimedAt(rows);
}

async function load(visit, get) {
  const query = {
    ...filtersOf(visit),
    roots: showsRoots(visit) || null,
    limit: PAGE_SIZE,
    payloads: false,
  };
  let page = { tasks: [], next_cursor: cursorOf(visit) };
  // A long search answers with an empty page and a cursor.
  for (let search = 0; search < SEARCHES_AT_A_TIME && !isHeld(visit); search++) {
    page = await get("tasks", { ...query, cursor: page.next_cursor }, { isCostly: search > 0 });
    if (page.tasks.length || !page.next_cursor) break;
  }
  return isHeld(visit) ? { ...visit.data, isHeld: true } : page;
}

const isWhole = ({ data, query }) => data && !data.next_cursor && !query.cursors;

/**
 * The overview's count, if that will do. It is exact for a list of everything in a state and kind.
 * For a list of roots it is an upper bound, and spares the store from counting a great many.
 */
function knownCount(visit, each) {
  const { state: _, kind, ...others } = filtersOf(visit);
  if (Object.keys(others).length || !state.service.overview) return null;
  const number = countsOf(kind).counts?.[each] ?? 0;
  if (!showsRoots(visit) || !number) return { number };
  return number > MOST_COUNTED ? { number, sign: "≤" } : null;
}

async function loadCounts(visit, get) {
  if (visit.data.isHeld && visit.later) return visit.later;
  const filters = filtersOf(visit);
  if (isWhole(visit) && !filters.state) return null;
  const roots = showsRoots(visit) || null;
  const ask = async (state) => {
    const answer = await get("count", { ...filters, state, roots }, { keep: 5000, isCostly: true });
    return [state, { number: answer.count, sign: answer.next_cursor && "≥" }];
  };
  return Object.fromEntries(
    await Promise.all(STATES.filter((each) => !knownCount(visit, each)).map(ask)),
  );
}

/** A count can be older than the rows, so where the rows tell the count, they win. */
function countOf(visit, state) {
  const chosen = filtersOf(visit).state;
  const seen = visit.data?.tasks.filter((task) => task.state === state).length ?? 0;
  if (isWhole(visit) && (!chosen || chosen === state)) return { number: seen };
  const found = knownCount(visit, state) ?? visit.later?.[state];
  return found && { ...found, number: Math.max(seen, found.number) };
}

function stateTabs(visit) {
  const chosen = filtersOf(visit).state;
  const counts = STATES.map((state) => countOf(visit, state));
  const all = counts.every(Boolean) && {
    number: sum(counts.map(({ number }) => number)),
    sign: counts.find(({ sign }) => sign)?.sign,
  };
  const tab = (state, known) => [
    [
      h("span", { "data-tone": state }, state ?? "All"),
      " ",
      h("b", known && [known.sign, count(known.number)]),
    ],
    refined(visit.query, { state }),
    state === chosen,
  ];
  return tabs("State", [
    tab(undefined, all),
    ...STATES.map((state, index) => tab(state, counts[index])),
  ]);
}

function draw(visit) {
  const { data } = visit;
  const pages = pager(visit, data?.next_cursor, ["Newer", "Older"]);
  const top = [heading("Tasks"), filterForm(visit)];
  const problem = visit.unapplied?.problem;
  if (problem) return [top, h("p.callout", { role: "alert", "data-tone": "warn" }, problem)];
  return [
    top,
    h("div.states", stateTabs(visit)),
    data &&
      h(
        "section.card",
        { "aria-label": "Tasks" },
        h("header.toolbar", toolbar(visit), pages),
        data.tasks.length ? h("ul.list", { onkeydown: moveByKey }, rows(visit)) : nothing(visit),
        data.tasks.length > 10 && pages && h("footer", pages),
      ),
  ];
}

function nothing(visit) {
  if (visit.data.next_cursor) return empty("No match so far. Older goes on with the search.");
  if (visit.query.cursors) {
    return empty(
      "No older task matches. ",
      h("a", { href: refined(visit.query) }, "See the newest"),
    );
  }
  if (!Object.keys(visit.query).length) return empty("No tasks yet.");
  const wider = h("a", { href: refined(visit.query, { children: true }) }, "Include children");
  return showsRoots(visit) ? empty("No roots match. ", wider) : empty("No tasks match.");
}

const isSelectable = (task) => !task.parent && can("steer");

function choose(visit, ids) {
  change(visit, { selected: new Set(ids) });
  if (!ids.length) refresh();
}

/** Offers only the actions that can take some task of the selection, or of the filter. */
function toolbar(visit) {
  const { data, selected = new Set() } = visit;
  const filters = filtersOf(visit);
  const roots = data.tasks.filter(isSelectable);
  const chosen = roots.filter(({ id }) => selected.has(id));
  const hasFilter = Object.keys(filters).length > 0 && !filters.parent && can("steer");
  const present = chosen.length
    ? chosen.map(({ state }) => state)
    : isWhole(visit)
      ? roots.map(({ state }) => state)
      : STATES.filter((each) =>
          filters.state ? each === filters.state : countOf(visit, each)?.number,
        );
  const unselect = () => change(visit, { selected: new Set() });
  const toFirstPage = () => visit.query.cursors && go(refined(visit.query));
  const confirm = (action) =>
    chosen.length
      ? confirmChosen(action, chosen, unselect)
      : confirmMatching(action, filters, toFirstPage);
  const offer = ([action, { states }]) =>
    (chosen.length > 0 || hasFilter) &&
    states.some((each) => present.includes(each)) &&
    button(
      `${capitalised(action)} ${chosen.length ? "selected" : "all"}`,
      !visit.unapplied && (() => confirm(action)),
    );
  const everything = h("input", {
    type: "checkbox",
    "aria-label": "Select this page",
    checked: chosen.length > 0 && chosen.length === roots.length,
    indeterminate: chosen.length > 0 && chosen.length < roots.length,
    onchange: () => choose(visit, chosen.length ? [] : roots.map(({ id }) => id)),
  });
  const status = joined(
    chosen.length ? `${chosen.length} selected` : showsRoots(visit) && "Roots only",
    (chosen.length > 0 || data.isHeld) &&
      `The list holds still, as of ${moment(visit.readAt ?? now()).slice(11)}`,
  );
  return h(
    "div.controls",
    roots.length > 0 && h("label.check", everything),
    Object.entries(ACTIONS).map(offer),
    status && quiet(status),
  );
}

/** The rows are one stop for Tab. The arrow keys move within them, and Space selects. */
function rows(visit) {
  const { data, selected = new Set(), lastTask } = visit;
  const stop = data.tasks.find(({ id }) => id === lastTask) ?? data.tasks[0];
  if (!data.isHeld) visit.readAt = now();
  return data.tasks.map((task) => {
    const { id, kind, group, parent } = task;
    const toggle = () =>
      choose(
        visit,
        selected.has(id) ? [...selected].filter((each) => each !== id) : [...selected, id],
      );
    const box = h("input", {
      type: "checkbox",
      tabindex: -1,
      "aria-label": `Select ${id}`,
      checked: selected.has(id),
      onchange: toggle,
    });
    const time = task.ended_at ?? task.accepted_at;
    return h(
      "li",
      { key: id, "data-selected": selected.has(id) },
      h("label.check", isSelectable(task) && box),
      h(
        "a.row",
        {
          href: taskLink(id),
          tabindex: task === stop ? 0 : -1,
          "data-focus": id === lastTask,
          draggable: "false",
        },
        h(
          "div.who",
          h("b", named(id)),
          h(
            "small",
            named(kind),
            group && [" · ", named(group)],
            parent && (task.is_undo ? " · undo" : " · child"),
          ),
        ),
        stateBadge(task),
        h("div.standing", h("bdi", standing(task, visit.readAt)), progressBar(task)),
        h(
          "time",
          { title: `${task.done ? "Ended" : "Accepted"} ${moment(time)}` },
          relative(time, visit.readAt),
        ),
      ),
    );
  });
}

function moveByKey(event) {
  const row = event.target.closest("li");
  const { firstElementChild: Home, lastElementChild: End } = row.parentElement;
  const next = {
    ArrowDown: row.nextElementSibling,
    ArrowUp: row.previousElementSibling,
    Home,
    End,
  }[event.key];
  if (next) next.querySelector("a").focus();
  else if (event.key === " ") row.querySelector("input")?.click();
  else return;
  event.preventDefault();
}
