"""A picture of the losses along paths."""

import io
from collections.abc import Mapping

import numpy as np

from lmc.connectivity.barriers import Report


def draw_paths(panels: Mapping[str, Mapping[str, Report]]) -> bytes:
    """A PNG with a panel for each title, of its reports by label. Lines are means; bands cover all pairs."""
    from matplotlib.figure import Figure

    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(3.6 * columns, 5.5), max(2.9 * rows, 3.8)), layout="constrained")
    for place, (title, reports) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="t, from A to B", ylabel="loss (nats)")
        axes.set_title(title.replace("$", r"\$"), fontsize="medium")
        first = next(iter(reports.values()))
        lines = [("naive", first, "naive", "0.3", "-")]
        if first["naive_folded_curve"] != first["naive_curve"]:
            lines.append(("naive, folded", first, "naive_folded", "0.6", "--"))
        lines += [(label, report, "aligned", f"C{n}", "-") for n, (label, report) in enumerate(reports.items())]
        for label, report, path, color, style in lines:
            curves = np.array([pair[f"{path}_curve"] for pair in report["pairs"]])
            axes.fill_between(report["t"], curves.min(0), curves.max(0), color=color, alpha=0.2, lw=0)
            label = f"{label}: {report[f'{path}_barrier']:.3f}"
            axes.plot(report["t"], curves.mean(0), style, color=color, lw=1.4, label=label)
        low, high = axes.get_ylim()
        axes.set(xlim=(0, 1), ylim=(low, high + (high - low) * 0.11 * -(-len(lines) // 2)))  # room for the legend
        axes.legend(frameon=False, fontsize="x-small", ncols=2, loc="upper center", columnspacing=1, handlelength=1.5)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
