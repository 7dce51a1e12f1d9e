// A chart over time. Its legend gives figures for the whole span, or for the point that the
// pointer or the arrow keys have chosen. All charts of a page share that point.

import { h } from "./dom.js";
import { clock, period } from "./format.js";
import { change, state } from "./state.js";

/**
 * Each series has a `field` of the points, a `label` and a `tone`. One that `isUndrawn` is only in
 * the legend, as a single outlier would flatten the lines.
 */
export function chart(title, { points, step, whole }, series, format, scale = round) {
  const { visit } = state;
  const last = points.length - 1;
  const chosen = points[visit.point];
  const drawn = series.filter(({ isUndrawn }) => !isUndrawn);
  const values = drawn.map(({ field }) => points.map((point) => point[field]));
  const top = scale(Math.max(0, ...values.flat()));
  const choose = (point) => point !== visit.point && change(visit, { point });
  const within = (index) => Math.max(0, Math.min(last, Math.round(index)));

  const legend = series.map(({ field, label, tone, isUndrawn }) => {
    const value = (chosen ?? whole)[field];
    return h(
      "li",
      { "data-tone": tone, "data-undrawn": isUndrawn },
      h("span", label),
      " ",
      h("b", value === null ? "–" : format(value)),
    );
  });
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    choose(within(((clientX - left) / width) * last));
  };
  const onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    choose(within((visit.point ?? last + 1) + move));
  };
  const leave = () => choose(undefined);
  const events = {
    onpointermove,
    onpointerdown: onpointermove,
    onkeydown,
    onblur: leave,
    onmouseleave: leave,
  };
  const end = chosen && Date.parse(chosen.start_at) + step * 1000;
  const ticks = [0, 0.25, 0.5, 0.75].map((part) => clock(points[within(part * last)].start_at));

  return h(
    "section.card.chart",
    { "aria-label": title },
    h(
      "header",
      h("h2", title),
      h("small", chosen ? `${clock(chosen.start_at)} to ${clock(end)}` : `${period(step)} a point`),
    ),
    h("ul.legend", { "aria-live": chosen && "polite" }, legend),
    h(
      "div.scale",
      [top, top / 2].map((value) => h("small", format(value))),
      h("small", "0"),
    ),
    h(
      "div.plot",
      {
        tabindex: 0,
        role: "img",
        "aria-label": `${title}. The arrow keys choose a time.`,
        ...events,
      },
      h(
        "svg",
        { viewBox: `0 0 ${last} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
        drawn.map(({ tone }, index) => paths(values[index], top, tone)),
        chosen && h("path.cursor", { d: `M${visit.point} 0V100` }),
      ),
    ),
    h(
      "div.ticks",
      [...ticks, "now"].map((tick) => h("small", tick)),
    ),
  );
}

/**
 * A line with a tint below it. Where nothing was measured, it has a gap and not a zero. Its last
 * stretch is dashed, because the last point is still filling.
 */
function paths(values, top, tone) {
  const points = values.map(
    (value, x) => value !== null && [x, (100 - (value / top) * 100).toFixed(1)],
  );
  const shapes = { area: "", line: "", filling: "", dots: "" };
  points.forEach((point, x) => {
    const [before, after] = [points[x - 1], points[x + 1]];
    if (point && before) {
      shapes[x === points.length - 1 ? "filling" : "line"] += `M${before}L${point}`;
      shapes.area += `M${before}L${point}V100h-1z`;
    } else if (point && !after) shapes.dots += `M${point}h0`;
  });
  return Object.entries(shapes).map(([look, d]) => h(`path.${look}`, { d, "data-tone": tone }));
}

/** The top of a scale: a round number whose half is round too. */
function round(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(most, 2)));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => factor * unit >= Math.max(most, 2));
}

export function roundSeconds(most) {
  const unit = [86_400, 3600, 60].find((size) => most > 2 * size) ?? 0.001;
  return round(most / unit) * unit;
}
