// Every schedule in the store, whichever node declares it.

import { taskLink } from "../address.js";
import { newId } from "../api.js";
import { concernsOf } from "../concerns.js";
import { h } from "../dom.js";
import { ZONE, counted, joined, moment, period, secondsBetween } from "../format.js";
import {
  actionButton,
  badge,
  button,
  cursorOf,
  empty,
  exactly,
  heading,
  named,
  now,
  pager,
  pauseButton,
  quiet,
  table,
} from "../parts.js";
import { getShared, isStale, openDialog, write } from "../state.js";

const WORDS = {
  overdue: "Overdue",
  failing: "Failing",
  unserved: "No node",
  held_up: "Held up",
  skipping: "Skipping",
};

export const schedules = { title: "Schedules", load, draw };

/** The first page starts with those of later pages that need attention. */
async function load(visit, get) {
  const cursor = cursorOf(visit);
  const [page, holdups] = await Promise.all([
    get("schedules", { cursor }),
    !cursor && getShared(get, "overview/holdups"),
  ]);
  const listed = new Set(page.schedules.map(({ name }) => name));
  const troubled = page.next_cursor && holdups ? holdups.schedules : [];
  const later = troubled.filter(({ name }) => !listed.has(name));
  return { ...page, schedules: [...later, ...page.schedules] };
}

const COLUMNS = [
  ["Schedule", "title", title],
  ["Status", "wide", status],
  [`Next run (${ZONE})`, "", ({ next_at }) => (next_at ? exactly(next_at) : quiet("None"))],
  ["Last run", "", lastRun],
  ["Actions", "actions", controls],
];

function draw(visit) {
  const rows = visit.data?.schedules;
  return [
    heading("Schedules", pager(visit, visit.data?.next_cursor)),
    rows &&
      h(
        "section.card",
        rows.length ? table(rows, ({ name }) => name, COLUMNS) : empty("There are no schedules."),
      ),
  ];
}

function title({ name, kind, group, cron, timezone, every }) {
  const when = cron ? `${cron} (${timezone})` : `every ${period(every)}`;
  return [named(name), h("small", named(joined(when, kind !== name && kind, group)))];
}

/** The status can be some seconds older than the row, so the row's own facts come first. */
function status({ name, paused, held_by, next_at, skipped, last_skip }) {
  const [concern] = concernsOf("schedule", name).filter(
    ({ type }) => paused === (type === "paused"),
  );
  const isDue = held_by || (next_at && secondsBetween(next_at, now()) > 2);
  const [word, tone] = paused
    ? ["Paused", "warn"]
    : concern
      ? [WORDS[concern.type] ?? concern.type, concern.tone]
      : isDue
        ? ["Due", "warn"]
        : [isStale() ? "Was on time" : "On time", "good"];
  const remove = button("Remove", () => confirmRemove(name));
  return [
    badge(word, tone),
    concern && h("small", concern.detail),
    last_skip && h("small", `${counted(skipped, "tick")} skipped, last at ${moment(last_skip.at)}`),
    held_by === "undeclared" && h("div", remove),
  ];
}

function lastRun({ last_run: run }) {
  if (!run) return quiet("None");
  const time = h("time", moment(run.at));
  return run.state ? h("a.last-run", { href: taskLink(run.task) }, time, badge(run.state)) : time;
}

const pathOf = (name) => `schedules/${encodeURIComponent(name)}`;

function controls({ name, paused, last_run: run }) {
  const path = pathOf(name);
  const toggle = async () => {
    await write(`${path}/${paused ? "resume" : "pause"}`);
    return `${paused ? "Resumed" : "Paused"} ${name}.`;
  };
  const runNow = async () => {
    const { accepted } = await write(`${path}/run`, { id: newId() });
    return accepted
      ? `Accepted a run of ${name}.`
      : "Its last run has not ended, so none was added.";
  };
  const isRunning = ["Queued", "Running", "Cancelling"].includes(run?.state);
  return h(
    "div.controls",
    pauseButton(name, paused, toggle),
    actionButton(`run ${name}`, "Run now", !isRunning && runNow, {
      title: isRunning && "Its last run has not ended.",
    }),
  );
}

function confirmRemove(name) {
  openDialog({
    title: "Remove this schedule",
    verb: "Remove the schedule",
    isDangerous: true,
    body: () => [
      h("p", h("b", named(name))),
      h("p", "Its pause and history go, and its tasks stay. Code that declares it adds it anew."),
    ],
    async submit() {
      await write(pathOf(name), undefined, { method: "DELETE" });
      return `Removed ${name}.`;
    },
  });
}
