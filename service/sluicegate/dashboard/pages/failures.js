// Failed tasks, grouped by kind and error type, with the largest group first.

import { link } from "../address.js";
import { confirmMatching } from "../bulk.js";
import { h } from "../dom.js";
import { count, counted, cut } from "../format.js";
import { ago, button, empty, heading, kindSelect, named, searchBox, taskAnchor } from "../parts.js";
import { getShared, refine } from "../state.js";

export const failures = {
  title: "Failures",
  load: ({ query }, get) => loadFailures(query, get),
  draw,
};

export const loadFailures = ({ kind }, get) => getShared(get, "overview/failures", { kind });

function draw(visit) {
  const { query, data } = visit;
  const wanted = (query.search ?? "").toLowerCase();
  const fits = ({ kind, error, sample }) =>
    `${kind} ${error} ${sample.message}`.toLowerCase().includes(wanted);
  const groups = data?.groups.filter(fits);
  const onchange = ({ target }) => refine(link("failures", { ...query, kind: target.value }));
  return [
    heading(
      "Failures",
      searchBox(visit, "Find an error"),
      kindSelect(query.kind, { "aria-label": "Kind", onchange }),
    ),
    data &&
      h(
        "section.card",
        groups.length
          ? failureList(groups)
          : empty(data.groups.length ? "No group matches." : "No stored task has failed."),
        data.more > 0 &&
          h(
            "footer",
            `${counted(data.more, "smaller group")} left out. Choose a kind to see its own.`,
          ),
      ),
  ];
}

export const failureList = (groups) =>
  h("ul.failures", { "data-steady": true }, groups.map(drawGroup));

function drawGroup({ kind, error, count: number, roots, first_at, last_at, sample }) {
  const filters = { state: "Failed", kind, error };
  const href = link("tasks", { ...filters, children: true });
  const children = number - roots;
  return h(
    "li",
    { key: `${kind}\n${error}` },
    h(
      "a.number",
      { href, "aria-label": `${counted(number, "task")} of ${kind} failed with ${error}` },
      count(number),
    ),
    h(
      "div.about",
      h("p", h("b", named(error)), " in ", named(kind)),
      sample.message && h("p.message", named(cut(sample.message, 300))),
      h(
        "small",
        "Last seen ",
        ago(last_at),
        " · first seen ",
        ago(first_at),
        children > 0 && ` · ${count(children)} in trees`,
      ),
    ),
    h(
      "div.controls",
      roots > 0 && [
        button("Retry all", () => confirmMatching("retry", filters)),
        button("Delete all", () => confirmMatching("delete", filters)),
      ],
    ),
    h(
      "details",
      h("summary", "Sample"),
      h("p", taskAnchor(sample.id)),
      h("pre.value", sample.traceback ?? `${error}: ${sample.message}`),
    ),
  );
}
