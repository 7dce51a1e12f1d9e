// The nodes that have joined the store, and those that were lost in the last hour.

import { h } from "../dom.js";
import { capitalised, count, counted, cut } from "../format.js";
import { badge, empty, exactly, heading, meter, named, quiet, table } from "../parts.js";
import { isStale, state } from "../state.js";

const TONES = { silent: "bad", lost: "bad", late: "warn", alive: "good" };

export const nodes = { title: "Nodes", load: () => ({}), draw };

const COLUMNS = [
  [
    "Node",
    "title",
    ({ name, kinds = [] }) => [named(name), h("small", named(cut(kinds.join(", "), 400)))],
  ],
  ["Status", "", statusBadge],
  ["Workers", "", workers],
  ["Last seen", "", ({ seen_at }) => exactly(seen_at)],
  ["Started", "", ({ started_at }) => exactly(started_at)],
];

function draw() {
  const { nodes, lost_nodes: lost } = state.service.overview;
  const order = Object.keys(TONES);
  const rows = [...lost.map((node) => ({ ...node, status: "lost" })), ...nodes];
  rows.sort((a, b) => order.indexOf(a.status) - order.indexOf(b.status));
  return [
    heading("Nodes"),
    h(
      "section.card",
      rows.length
        ? table(rows, ({ id, lost_at }) => id + lost_at, COLUMNS)
        : empty("No node has joined."),
    ),
  ];
}

function statusBadge({ status }) {
  if (status === "alive" && isStale()) return badge("Was alive", "Cancelled");
  return badge(capitalised(status), TONES[status]);
}

function workers({ lost_at, tasks, running, concurrency }) {
  if (lost_at) return `It had ${counted(tasks, "task")}`;
  if (!concurrency) return quiet("It runs no tasks");
  return [
    `${count(running)} of ${count(concurrency)} busy`,
    meter(running / concurrency, "Busy workers", "Running"),
  ];
}
