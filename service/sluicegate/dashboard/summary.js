// How full the queue is, and the count in each state. A count is also a filter.

import { fill, setText } from "./dom.js";
import { count, span } from "./format.js";
import { linkTo } from "./view.js";

const root = document.getElementById("summary");
const gauge = root.querySelector(".gauge");

export function showSummary({ now, counts, oldest_due_at, ...bounds }, view) {
  const { capacity, capacity_used, waiting_capacity, waiting_capacity_used } = bounds;
  for (const link of root.querySelectorAll(".count")) {
    const { state } = link.dataset;
    const isChosen = view.state === state;
    setText(link.querySelector("b"), count(counts[state]));
    link.href = linkTo({ state: isChosen ? "" : state, cursors: "" });
    link.ariaCurrent = String(isChosen);
  }
  const isFull = capacity_used >= capacity || waiting_capacity_used >= waiting_capacity;
  gauge.classList.toggle("full", isFull);
  Object.assign(gauge.querySelector("progress"), { max: capacity, value: capacity_used });
  fill(gauge, {
    fullness: isFull
      ? "Full: new tasks are refused"
      : `${count(capacity_used)} of ${count(capacity)} places in use`,
    oldest: oldest_due_at ? `Longest wait ${span(oldest_due_at, now)}` : "None is ready to start",
  });
}
