// The nodes and the schedules.

import { fill, fromTemplate, syncChildren } from "./dom.js";
import { count, joined, span } from "./format.js";

export function showRosters({ now, nodes, schedules }) {
  const byId = nodes.toSorted((one, other) => one.id.localeCompare(other.id));
  show("nodes", byId, (node) => ({
    name: node.name,
    status: node.concurrency
      ? `${count(node.running)} of ${count(node.concurrency)} workers busy`
      : "Runs no tasks",
    about: joined(
      `Up ${span(node.started_at, now)}`,
      `seen ${span(node.seen_at, now)} ago`,
      node.kinds.join(", "),
    ),
  }));
  show("schedules", schedules, ({ name, kind, cron, timezone, every, next_at }) => ({
    name,
    status: next_at ? `Next in ${span(now, next_at)}` : "No more runs",
    about: joined(
      kind !== name && kind,
      cron ? `${cron} (${timezone})` : `Every ${count(every)} s`,
    ),
  }));
}

function show(section, items, describe) {
  syncChildren(document.querySelector(`#${section} ul`), items, {
    key: (item) => item.id ?? item.name,
    create: () => fromTemplate("roster-entry"),
    update: (entry, item) => fill(entry, describe(item)),
  });
}
