"""Samples as a Markdown table and a chart."""

import math
from statistics import median, quantiles

from .contenders import CONTENDERS, OURS

RATE = "thousand/s"


def medians(row):
    scale = 1000 if row["unit"] == RATE else 1
    return {name: median(samples) / scale for name, samples in row["samples"].items()}


def ratios(row):
    """For each round, our rate over that of the peer with the best median."""
    fastest = max((each for name, each in row["samples"].items() if name != OURS), key=median)
    return [ours / theirs for ours, theirs in zip(row["samples"][OURS], fastest, strict=True)]


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == 0 else f"{value:.1f}"


def verdict(row):
    if row["target"] is None:
        return ["", ""]
    each = ratios(row)
    low, _, high = quantiles(each) if len(each) > 1 else each * 3
    return [
        f"{median(each):.2f}× ({low:.2f} to {high:.2f})",
        f"{row['target']}× {'met' if median(each) >= row['target'] else 'MISSED'}",
    ]


def table(results, setting):
    lines = [["", *CONTENDERS, "ratio (quartiles)", "target"]]
    for title, row in results.items():
        values = medians(row)
        cells = [number(values[name]) if name in values else "" for name in CONTENDERS]
        lines.append([f"{title} ({row['unit']})", *cells, *verdict(row)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
    return f"{text}\n{'; '.join(f'{key} {value}' for key, value in setting.items())}\n"


def chart(results, path):
    # Imported late: its many objects would slow the collector during the measurements.
    from matplotlib.figure import Figure

    columns = min(3, len(results))
    lines = math.ceil(len(results) / columns)
    figure = Figure(figsize=(4 * columns, 1.9 * lines), layout="constrained")
    for position, (title, row) in enumerate(results.items(), start=1):
        values = medians(row)
        axes = figure.add_subplot(lines, columns, position)
        colours = ["#0b6e99" if name == OURS else "#b8bec4" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [number(value) for value in values.values()], padding=3, fontsize=9)
        better = "more" if row["unit"] == RATE else "less"
        axes.set_title(f"{title}\n{row['unit']}, {better} is better", loc="left", fontsize=10)
        axes.set(xticks=[], ylim=(len(CONTENDERS) - 0.4, -0.6))
        axes.margins(x=0.2)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
