"""Figures for a paper: scores along paths, and barriers against a step. Lines are means, and bands cover all pairs."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmc.connectivity.barriers import Report
from lmc.connectivity.tables import is_folded, method_name

Panels = Mapping[str, Sequence[Report]]  # by title
Pictures = dict[str, bytes]  # by the ending of a file's name

COLORS = {"weights": "#0072B2", "activations": "#009E73", "learned": "#D55E00"}  # distinct under colour blindness
STYLE: Any = {
    "pdf.fonttype": 42,  # publishers refuse the Type 3 fonts that are the default
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "legend.columnspacing": 1.2,
    "legend.frameon": False,
}
COLUMNS = 4


class Line(NamedTuple):
    path: str
    reports: list[Report]  # one for each step
    style: dict[str, Any]


def draw_paths(panels: Panels, accuracy: bool = False) -> Pictures:
    """The loss along each panel's paths, and with `accuracy` that too."""

    def draw(axes: Any, line: Line, series: str, scale: float) -> None:
        (report,) = line.reports
        curves = scale * np.array([pair[f"{series}_curve"] for pair in report["pairs"]])
        _band(axes, report["t"], curves, line.style)
        axes.set(xlim=(0, 1), xlabel="t, from A to B")

    return _figure(panels, draw, ["loss (nats)", *["next-token accuracy (%)"] * accuracy])


def draw_barriers(panels: Panels, key: str, xlabel: str, accuracy: bool = False) -> Pictures:
    """The barriers of each panel's reports against the step that each has under `key`."""

    def draw(axes: Any, line: Line, series: str, scale: float) -> None:
        reports = sorted(line.reports, key=lambda report: report[key])
        steps = [report[key] for report in reports]
        barriers = scale * np.array([[pair[f"{series}_barrier"] for pair in report["pairs"]] for report in reports])
        _band(axes, steps, barriers.T, line.style | {"marker": "o", "markersize": 3})
        axes.set_xlabel(xlabel)
        _step_axis(axes, steps)

    return _figure(panels, draw, ["loss barrier (nats)", *["accuracy barrier (points)"] * accuracy])


def _step_axis(axes: Any, steps: Sequence[int]) -> None:
    """Steps that grow by a factor get a logarithmic axis, with room for 0."""
    gaps = np.diff(steps)
    if len(steps) > 2 and gaps.max() > 4 * gaps.min():
        axes.set_xscale("symlog", linthresh=min(step for step in steps if step), linscale=0.5)
        axes.minorticks_off()
    shown = steps[:: -(-len(steps) // 7)]
    axes.set_xticks(shown, [f"{step:,}" for step in shown])


def _band(axes: Any, x: Sequence[float], by_pair: np.ndarray, style: dict[str, Any]) -> None:
    axes.fill_between(x, by_pair.min(0), by_pair.max(0), color=style["color"], alpha=0.18, linewidth=0)
    axes.plot(x, by_pair.mean(0), linewidth=1.3, **style)


def _lines(reports: Sequence[Report]) -> list[Line]:
    methods: dict[str, list[Report]] = {}
    for report in reports:
        methods.setdefault(method_name(report), []).append(report)
    first = next(iter(methods.values()))
    lines = [Line("naive", first, {"label": "naive", "color": "0.15", "zorder": 3})]
    if any(map(is_folded, first)):
        lines.append(Line("naive_folded", first, {"label": "naive, folded", "color": "0.6", "linestyle": ":"}))
    for label, own in methods.items():
        dashes = "--" if own[0]["parameterization"] == "products" else "-"
        lines.append(Line("aligned", own, {"label": label, "color": COLORS[own[0]["align"]], "linestyle": dashes}))
    return lines


def _figure(panels: Panels, draw: Callable[[Any, Line, str, float], None], ylabels: Sequence[str]) -> Pictures:
    """Each panel has a plot of the loss, and with a second label one of the accuracy beside it."""
    import matplotlib
    from matplotlib.figure import Figure

    plots = [(title, number) for title in panels for number in range(len(ylabels))]
    rows = len(panels) if len(ylabels) > 1 else -(-len(plots) // COLUMNS)
    columns = -(-len(plots) // rows)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(max(3.3 * columns, 4.6), 2.6 * rows + 0.5), layout="constrained")
        legend: dict[str, Any] = {}
        for place, (title, number) in enumerate(plots, 1):
            axes = figure.add_subplot(rows, columns, place, ylabel=ylabels[number])
            axes.set_title(title.replace(", which", ",\nwhich"))
            for line in _lines(panels[title]):
                draw(axes, line, *((f"{line.path}_accuracy", 100) if number else (line.path, 1)))
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            legend |= {str(drawn.get_label()): drawn for drawn in axes.get_lines()}
        labels = sorted(legend, key=lambda label: not label.startswith("naive"))
        handles = [legend[label] for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=2 if columns == 1 else 4)
        pictures = {}
        for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):  # so that equal results give equal files
            picture = io.BytesIO()
            figure.savefig(picture, format=kind, dpi=150, metadata=metadata)
            pictures[kind] = picture.getvalue()
    return pictures
