// Kinds, groups and quotas, which are paused, resumed and limited in the same way.

import { link } from "../address.js";
import { readNumber, readWhole, refusal } from "../dialog.js";
import { h } from "../dom.js";
import { capitalised, count, joined, moment, period } from "../format.js";
import {
  badge,
  button,
  countAnchor,
  cursorOf,
  empty,
  field,
  heading,
  input,
  meter,
  named,
  pager,
  pauseButton,
  quiet,
  searchBox,
  table,
  tabs,
} from "../parts.js";
import { getShared, openDialog, state, write } from "../state.js";

const PAGE_SIZE = 50;
const LIMITS = ["limit", "rate", "capacity"];

export const kinds = { title: "Kinds", load: () => ({}), draw: drawKinds };

export const groups = { title: "Groups", load: loadGroups, draw: drawGroups };

export const quotas = { title: "Quotas", load: () => ({}), draw: drawQuotas };

/** The store orders names by code point, and JavaScript by UTF-16 unit. */
const sortKey = (name) =>
  Array.from(name, (each) => each.codePointAt(0).toString(16).padStart(6)).join("");
const byName = (a, b) => (sortKey(a) < sortKey(b) ? -1 : Number(a !== b));

async function loadGroups(visit, get) {
  const { search, order } = visit.query;
  if (!search && order !== "size") return loadGroupsByName(visit, get);
  const { groups, limits, more } = await getShared(get, "overview/groups", { search });
  // A group needs no task to be paused or limited.
  const unknown = search && groups[0]?.name !== search ? [{ name: search, isUnknown: true }] : [];
  return { rows: [...groups, ...unknown], limits, more };
}

/** Merges a page of the groups that have tasks with one of those that have limits. */
async function loadGroupsByName(visit, get) {
  const after = cursorOf(visit);
  const [busy, stored] = await Promise.all([
    get("groups", { cursor: after, limit: PAGE_SIZE }),
    get("limits", { cursor: after && `group:${after}` }),
  ]);
  const limits = stored.limits.filter(({ group }) => group);
  // Past the end of either page, a group would lack its counts or its limits.
  const [last] = [busy.next_cursor, stored.next_cursor && limits.at(-1)?.group]
    .filter(Boolean)
    .sort(byName);
  const found = new Map([
    ...limits.map(({ group: name }) => [name, { name }]),
    ...busy.groups.map((each) => [each.name, each]),
  ]);
  const names = [...found.keys()].filter((name) => !last || byName(name, last) <= 0).sort(byName);
  return { rows: names.map((name) => found.get(name)), limits, last };
}

const number = (value) => (value ? count(value) : quiet("0"));

function drawKinds() {
  const rows = state.service.overview.kinds.toSorted((a, b) => a.name.localeCompare(b.name));
  const counts = ["Queued", "Running", "Succeeded", "Failed"].map((each) => [
    each,
    "number",
    ({ name, counts }) => countAnchor(counts[each], { kind: name, state: each }),
  ]);
  const title = ({ name, queue }) => [
    h("a", { href: link("overview", { kind: name }) }, named(name)),
    queue && queue !== "default" && h("small", "queue ", named(queue)),
  ];
  return [
    heading("Kinds"),
    h(
      "section.card",
      rows.length
        ? steering("kind", rows, state.service.limits, title, counts)
        : empty("No kind is declared."),
    ),
  ];
}

function drawGroups(visit) {
  const { search, order } = visit.query;
  const orders = [
    ["By name", link("groups"), !search && order !== "size"],
    ["Largest first", link("groups", { order: "size" }), Boolean(search) || order === "size"],
  ];
  const top = heading(
    "Groups",
    searchBox(visit, "Find a group"),
    tabs("Order", orders),
    pager(visit, visit.data?.last),
  );
  if (!visit.data) return top;
  const { limits, more } = visit.data;
  const { group_limit: limit, group_capacity: capacity } = state.service.overview;
  const rows = visit.data.rows.map((row) => ({ ...row, limit, capacity }));
  const counts = [
    [
      "Queued",
      "number",
      ({ name, queued }) => countAnchor(queued, { group: name, state: "Queued" }),
    ],
    ["Running", "number", ({ running }) => number(running)],
    ["Waiting", "number", ({ waiting }) => number(waiting)],
  ];
  const title = ({ name, isUnknown }) => [
    h("a", { href: link("tasks", { group: name }) }, named(name)),
    isUnknown && h("small", "No group of this name has unfinished tasks."),
  ];
  const none = empty("No group has unfinished tasks or limits.");
  return [
    top,
    h(
      "section.card",
      rows.length ? steering("group", rows, limits, title, counts) : none,
      more && h("footer", "Smaller groups are left out. Search for one by its name."),
    ),
  ];
}

function drawQuotas() {
  const { quotas, limits } = state.service;
  // A quota has the limits in force, which are the code's only where none is stored.
  const rows = quotas.map((quota) => {
    const stored = limits.find((each) => each.quota === quota.name);
    const [limit, rate] = ["limit", "rate"].map((each) => (stored?.[each] ? null : quota[each]));
    return { ...quota, limit, rate, units: quota.rate?.[0] };
  });
  const title = ({ name, held_until: end }) => [
    named(name),
    end && badge(`Held until ${moment(end).slice(11)}`, "warn"),
  ];
  const waiting = (quota) => countAnchor(quota.waiting, { waiting: "quota" });
  const spent = ({ used, units }) =>
    units
      ? [
          `${count(used)} of ${count(units)}`,
          meter(used / units, "Units used", used < units ? "Running" : "warn"),
        ]
      : quiet("No rate");
  const counts = [
    ["Running", "number", ({ running }) => number(running)],
    ["Waiting", "number", waiting],
    ["Units used", "number", spent],
  ];
  const content = rows.length
    ? steering("quota", rows, limits, title, counts)
    : empty("No quota is declared.");
  return [heading("Quotas"), h("section.card", content)];
}

/** `scope` is "kind", "group" or "quota". */
function steering(scope, rows, limits, title, counts) {
  const stored = new Map(limits.map((each) => [each[scope], each]));
  const limitsOf = ({ name }) => stored.get(name) ?? {};
  const controls = (row) => {
    const { name } = row;
    const { paused } = limitsOf(row);
    const toggle = async () => {
      await write(paused ? "resume" : "pause", { [scope]: name });
      return paused ? `Resumed ${name}.` : `Paused ${name}. What is running goes on.`;
    };
    return h(
      "div.controls",
      pauseButton(name, paused, toggle),
      button("Set limits", () => askForLimits(scope, name, limitsOf(row))),
    );
  };
  return table(rows, ({ name }) => name, [
    [
      capitalised(scope),
      "title",
      (row) => [title(row), limitsOf(row).paused && badge("Paused", "warn")],
    ],
    ...counts,
    ["Limits", "wide", (row) => limitsCell(limitsOf(row), row)],
    ["Actions", "actions", controls],
  ]);
}

/** The limits in force, each with its source. One that was set here overrides the code's. */
function limitsCell(stored, row) {
  const coded = (isOverridden) =>
    limitWords(
      Object.fromEntries(
        LIMITS.map((each) => [each, (stored[each] != null) === isOverridden ? row[each] : null]),
      ),
    );
  const [set, standing, overridden] = [limitWords(stored), coded(false), coded(true)];
  if (!set && !standing) return quiet("No limits");
  return [
    set &&
      h("div", set, h("small", "set at run time", overridden && `, over the code's ${overridden}`)),
    standing && h("div", standing, h("small", "from the code")),
  ];
}

function limitWords({ limit, rate, capacity }) {
  return joined(
    limit != null && `limit ${count(limit)}`,
    rate && `rate ${count(rate[0])} in ${period(rate[1])}`,
    capacity != null && `capacity ${count(capacity)}`,
  );
}

/** Sends only the edited limits, so as not to undo what someone else has set meanwhile. */
function askForLimits(scope, name, shown) {
  const { limit, rate, capacity } = shown;
  const shownPeriod = rate?.[1] ?? 60;
  const edited = {}; // A field stays in it, since a try whose answer was lost may have stored it.
  const number = (name, value, props) =>
    input(name, { value: String(value ?? ""), inputmode: "decimal", ...props });
  openDialog({
    title: `Limits of ${name}`,
    verb: "Save",
    body: () => [
      h("p.quiet", "They apply at once on every node. A blank restores what the code says."),
      field("Limit", number("limit", limit, { autofocus: true }), "At most this many run at once."),
      h(
        "div.fields",
        field(
          "Rate",
          number("rate", rate?.[0]),
          `At most this many ${scope === "quota" ? "units" : "start"}`,
        ),
        field("Period", number("period", shownPeriod), "in this many seconds."),
      ),
      scope === "group" &&
        field("Capacity", number("capacity", capacity), "At most this many may be Queued."),
    ],
    async submit(values) {
      const [starts, seconds] = [readWhole(values, "rate", 1), readNumber(values, "period")];
      if (starts !== null && !(seconds > 0)) throw refusal("period", "must be above 0 for a rate");
      if (starts === null && seconds !== null && seconds !== shownPeriod) {
        throw refusal("rate", "is needed with a period");
      }
      const limits = {
        limit: readWhole(values, "limit", 1),
        rate: starts === null ? null : [starts, seconds],
      };
      if (scope === "group") limits.capacity = readWhole(values, "capacity", 1);
      for (const [each, value] of Object.entries(limits)) {
        if (each in edited || String(value) !== String(shown[each] ?? null)) edited[each] = value;
      }
      if (!Object.keys(edited).length) return "Nothing was changed.";
      await write("limits", { [scope]: name, ...edited }, { method: "PATCH" });
      return "The limits are stored.";
    },
  });
}
