// Every schedule in the store, whichever node declares it.

import { taskLink } from "../address.js";
import { newId } from "../api.js";
import { troubleOf } from "../concerns.js";
import { h } from "../dom.js";
import { ZONE, capitalised, counted, joined, moment, period } from "../format.js";
import {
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
import { act, getShared, write } from "../state.js";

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

function status(schedule) {
  const { skipped, last_skip } = schedule;
  const trouble = troubleOf(schedule, now());
  return [
    trouble ? badge(capitalised(trouble.word), "warn") : badge("On time", "good"),
    trouble && h("small", trouble.cause),
    last_skip && h("small", `${counted(skipped, "tick")} skipped, last at ${moment(last_skip.at)}`),
  ];
}

function lastRun({ last_run: run }) {
  if (!run) return quiet("None");
  const time = h("time", moment(run.at));
  return run.state ? h("a.last-run", { href: taskLink(run.task) }, time, badge(run.state)) : time;
}

function controls({ name, paused, last_run: run }) {
  const path = `schedules/${encodeURIComponent(name)}`;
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
    pauseButton(paused, toggle),
    button("Run now", !isRunning && (() => act(runNow)), {
      title: isRunning && "Its last run has not ended.",
    }),
  );
}
