// The first screen: what needs attention, the counts, the charts and the largest failures.

import { link } from "../address.js";
import { chart, roundSeconds } from "../chart.js";
import { concerns } from "../concerns.js";
import { h } from "../dom.js";
import { clock, count, cut, duration, moment, relative, span } from "../format.js";
import { card, countsOf, heading, icon, kindSelect, meter, named, now, tabs } from "../parts.js";
import { isStale, refine, state } from "../state.js";
import { STATES } from "../wording.js";
import { failureList, loadFailures } from "./failures.js";

const CONCERNS_SHOWN = 6;
const FAILURES_SHOWN = 3;

export const overview = { title: "Overview", load, draw };

async function load({ query: { kind, span } }, get) {
  const [history, failures] = await Promise.all([
    get("overview/history", { kind, span }, { keep: span === "day" ? 30_000 : 8000 }),
    loadFailures({ kind }, get),
  ]);
  return { history, failures };
}

function draw({ query, data }) {
  const { kind } = query;
  const onchange = ({ target }) => refine(link("overview", { ...query, kind: target.value }));
  const spans = ["hour", "day"].map((each) => [
    `Last ${each}`,
    link("overview", { kind, span: each }),
    each === (query.span ?? "hour"),
  ]);
  const groups = data?.failures.groups ?? [];
  return [
    heading("Overview", kindSelect(kind, { "aria-label": "Kind", onchange }), tabs("Span", spans)),
    attention(),
    tiles(kind),
    data && charts(data.history),
    groups.length > 0 &&
      card(
        "Largest failures",
        h("a.button.plain", { href: link("failures", { kind }) }, "See all"),
        failureList(groups.slice(0, FAILURES_SHOWN)),
      ),
  ];
}

function attention() {
  const all = concerns();
  if (!all.length && isStale()) return null;
  if (!all.length) {
    return h(
      "p.calm",
      { "data-tone": "good" },
      icon("check"),
      "The tasks, the nodes and the schedules are in order.",
    );
  }
  const item = ({ tone, type, subject, name, title, detail, since, href }) =>
    h(
      "a.concern",
      { key: `${type} ${subject} ${name}`, href, "data-tone": tone },
      icon("failures"),
      h("div", h("b", named(title)), " ", h("span", named(cut(detail, 120)))),
      since &&
        h(
          "time",
          { title: moment(since) },
          `since ${clock(since)}`,
          h("small", relative(since, now())),
        ),
      icon("next"),
    );
  const list = (some) => h("div.concerns", { "data-steady": true }, some.map(item));
  const rest = all.slice(CONCERNS_SHOWN);
  const critical = rest.filter(({ severity }) => severity === "critical").length;
  const more = `${count(rest.length)} more${critical ? `, ${count(critical)} critical` : ""}`;
  return h(
    "section",
    { "aria-label": "Needs attention" },
    list(all.slice(0, CONCERNS_SHOWN)),
    rest.length > 0 && h("details", h("summary", more), list(rest)),
  );
}

function tiles(kind) {
  const { overview } = state.service;
  const { capacity, capacity_used: used, oldest_due_at: due } = overview;
  const { counts = {}, waiting } = countsOf(kind);
  const notes = {
    Queued: !kind && [
      meter(used / capacity, "Capacity in use", used >= capacity ? "bad" : "Queued"),
      h("small", `${count(used)} of ${count(capacity)} places`),
      due && h("small", `Oldest due ${span(due, now())} ago`),
    ],
    Running: waiting > 0 && h("small", `${count(waiting)} of them waiting`),
  };
  const tile = (each) =>
    h(
      "a.card.tile",
      { href: link("tasks", { state: each, kind, children: true }), "data-tone": each },
      h("span", each),
      " ",
      h("b", count(counts[each] ?? 0)),
      " ",
      notes[each],
    );
  return h("nav.tiles", { "aria-label": "Counts" }, STATES.map(tile));
}

function charts(history) {
  const times = (name, tone) => [
    { field: `median_${name}`, label: "Median", tone },
    { field: `p99_${name}`, label: "99th percentile", tone: "Cancelling" },
    { field: `max_${name}`, label: "Longest", tone: "Cancelled", isUndrawn: true },
  ];
  const flow = [
    { field: "accepted", label: "Accepted", tone: "Queued" },
    { field: "succeeded", label: "Succeeded", tone: "Succeeded" },
    { field: "failed", label: "Failed", tone: "Failed" },
  ];
  const backlog = [{ field: "backlog", label: "Most Queued", tone: "Queued" }];

  return h(
    "div.charts",
    chart("Throughput", history, flow, count),
    chart("Backlog", history, backlog, count),
    chart("Wait time", history, times("wait", "Queued"), duration, roundSeconds),
    chart("Run time", history, times("run", "Running"), duration, roundSeconds),
  );
}
