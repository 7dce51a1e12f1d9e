"""Samples as Markdown tables and a chart."""

import math
from itertools import groupby
from statistics import median

from .results import RATE


def number(value):
    if value >= 100 or value == 0:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def with_spread(values, unit=""):
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return f"{number(median(values))}{unit}{spread}"


def table(lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def verdict(target, values):
    unit = "×" if target.over else f" {target.of[0].unit}"
    bounds = [target.at_least if target.more_is_better else target.at_most, target.aim]
    sign = "≥" if target.more_is_better else "≤"
    return [
        target.title,
        with_spread(values, unit),
        *(
            f"{sign} {bound:g}{unit} {'met' if target.reaches(median(values), bound) else 'MISSED'}"
            if bound is not None
            else ""
            for bound in bounds
        ),
    ]


def measure_tables(results):
    """Neighbouring measures of the same contenders share a table."""
    samples = results.samples
    for names, group in groupby(samples, key=lambda measure: list(samples[measure])):
        measures = list(group)
        head = ["", *(f"{measure.title} ({measure.unit})" for measure in measures)]
        body = [[name, *(with_spread(samples[each][name]) for each in measures)] for name in names]
        yield table([head, *body])


def markdown(results, targets, notes):
    """`notes` has, under each heading, a value for each name."""
    verdicts = [verdict(each, values) for each in targets if (values := results.values(each))]
    parts = [
        "## Targets\n",
        "Each figure is the median of the rounds, with their range. Ratios are taken by round.\n",
        table([["", "Measured", "Target", "Aim"], *verdicts]),
        "## Measurements\n",
        *measure_tables(results),
    ]
    for heading, values in notes.items():
        if values:
            parts += [f"## {heading}\n", "".join(f"- {k}: {v}\n" for k, v in values.items())]
    return "\n".join(parts)


def chart(results, path):
    from matplotlib.figure import Figure  # slow to import, and needed only at the end

    panels = {measure: each for measure, each in results.samples.items() if measure.charted}
    columns = min(2, len(panels)) or 1
    lines = math.ceil(len(panels) / columns) or 1
    bars_in_a_panel = max(map(len, panels.values()), default=1)
    height = lines * (0.7 + 0.24 * bars_in_a_panel)
    figure = Figure(figsize=(7 * columns, height), layout="constrained")
    for position, (measure, samples) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, columns, position)
        for place, (name, values) in enumerate(samples.items()):
            is_ours = name.startswith("Sluicegate") or measure.title.startswith("Overload")
            axes.barh(name, median(values), color="#0b6e99" if is_ours else "#b8bec4")
            axes.hlines(place, min(values), max(values), color="black", linewidth=1)
            label = f" {number(median(values))}"
            axes.text(max(values), place, label, verticalalignment="center", fontsize=9)
        better = "more" if measure.unit == RATE else "less"
        title = f"{measure.title}\n{measure.unit}, {better} is better"
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], ylim=(bars_in_a_panel - 0.4, -0.6))
        axes.margins(x=0.2)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
