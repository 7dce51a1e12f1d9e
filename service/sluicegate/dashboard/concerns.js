// Where each of the status's concerns is dealt with. The service decides what is one, and its rank.

import { link } from "./address.js";
import { state } from "./state.js";

const TASK_FILTERS = {
  retrying: { waiting: "time" },
  held: { waiting: "code" },
  failed_undo: { state: "Failed" },
  stuck: { state: "Cancelling" },
  slow: { state: "Queued" },
};

// No filter finds just the tasks that these concerns count, so each says what its link lists.
const LISTED = {
  retrying: "The link lists all of this kind that wait for their time, retried or not.",
  failed_undo: "The link lists all of this kind that failed, undos or not.",
};

function placeOf({ subject, type, name }) {
  if (subject === "kind" && type === "failing") return ["failures", { kind: name }];
  if (subject === "kind" && type in TASK_FILTERS) {
    return ["tasks", { kind: name, ...TASK_FILTERS[type], children: true }];
  }
  if (subject === "group") return ["groups", { search: name }];
  if (subject !== "service") return [`${subject}s`];
  if (type === "unserved") return ["nodes"];
  return ["tasks", { state: type === "full" ? "Queued" : "Running" }];
}

const all = () => state.service?.status?.concerns ?? [];

/** Adds a `tone`, and the `page` and the `href` that deal with it. */
function placed(concern) {
  const [page, query] = placeOf(concern);
  const tone = concern.severity === "critical" ? "bad" : "warn";
  const detail = [concern.detail, LISTED[concern.type]].filter(Boolean).join(" ");
  return { ...concern, detail, tone, page, href: link(page, query) };
}

export const concerns = () => all().map(placed);

export const concernsOf = (subject, name) =>
  all()
    .filter((each) => each.subject === subject && each.name === name)
    .map(placed);
