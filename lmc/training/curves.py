"""A picture of the metrics of one run or several."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Line = Mapping[str, Any]

# The metric of each panel, and its title. A panel with no values in any run is left out.
PANELS = {
    "loss": "Loss (nats)",
    "eval_exact_match": "Exact answers (%)",
    "eval_vqa_official": "VQA accuracy (%)",
    "eval_wer": "Word error rate (%)",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
    "expert_load_max": "Busiest expert's load (1 is even)",
    "router_entropy_min": "Lowest router entropy (nats)",
}
DRAWN = ("step", "eval_loss", "eval_capped_batches", *PANELS)
LEGEND_IN_PANEL = 2  # runs at most; more would cover their curves


class Layout(NamedTuple):
    metrics: Sequence[str] = ()  # a panel for each; default the PANELS
    x: str = "step"  # or another count that grows with it
    log_x: bool = False
    log_y: bool = False
    format: str = "png"


USUAL = Layout()


def drawn_part(line: Line, names: Sequence[str] = DRAWN) -> dict[str, Any]:
    """The few values that the picture needs from a line of metrics."""
    values = {name: line[name] for name in names if name in line}
    if entropies := _by_layer(line, "router_entropy/"):
        values["router_entropy_min"] = min(entropies)
    if "expert_load_max" not in line and (loads := _by_layer(line, "expert_load/")):
        values["expert_load_max"] = max((share or 0.0) * len(load) for load in loads for share in load)
    return values


def _by_layer(line: Line, prefix: str) -> list[Any]:
    return [value for name, value in line.items() if name.startswith(prefix) and value is not None]


def draw_curves(runs: Mapping[str, Sequence[Line]], layout: Layout = USUAL) -> bytes:
    """A picture of each line's `drawn_part`, by the runs' labels. It uses no global state, so any thread may call."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    found = [name for name in PANELS if name == "loss" or any(points(lines, name) for lines in runs.values())]
    names = layout.metrics or found
    columns = min(len(names), 3 if len(names) > 4 else 2)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.3 * rows))
    figure.subplots_adjust(0.15 / columns, 0.16 / rows, 0.98, 1 - 0.11 / rows, wspace=0.24, hspace=0.4)
    colors = [colormaps["turbo"](n / len(runs)) if len(runs) > 10 else f"C{n}" for n in range(len(runs))]
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, title=_without_math(PANELS.get(name, name)), xlabel=layout.x)
        for color, (label, lines) in zip(colors, runs.items(), strict=True):
            _draw_run(axes, name, lines, layout, color, _without_math(label) if len(runs) > 1 else None)
        _style_axes(axes, layout, from_zero=not layout.metrics and name != "loss")
    first = figure.axes[0]
    if len(runs) > LEGEND_IN_PANEL:
        _legend_below(first, list(map(_without_math, runs)), colors, columns)
    elif len(first.lines) > 1 or (first.lines and len(runs) > 1):
        first.legend(frameon=False, fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format=layout.format, dpi=100, bbox_inches="tight" if len(runs) > 1 else None)
    return picture.getvalue()


def _draw_run(axes: "Axes", name: str, lines: Sequence[Line], layout: Layout, color: Any, label: str | None) -> None:
    """The panel of the loss has the validation loss too, unless the user chose the metrics."""
    has_both = name == "loss" and not layout.metrics
    capped = " (capped)" if any("eval_capped_batches" in line for line in lines) else ""
    for metric, part in {name: "train", "eval_loss": f"valid{capped}"}.items() if has_both else [(name, "")]:
        if not (found := points(lines, metric)):
            continue
        style: dict[str, Any] = {"color": color, "lw": 1.2, "marker": "." if len(found) == 1 else None}
        if metric.startswith("eval_"):
            style |= {"marker": "o", "ms": 4, "lw": 1, "ls": "--" if has_both else "-"}
            style["color"] = "C1" if has_both and label is None else color
        text = " " + ", ".join(filter(None, (label, part)))  # a legend would drop a label that starts with _
        steps, values = zip(*found, strict=True)
        axes.plot(steps if layout.x == "step" else _counts_at(steps, lines, layout.x), values, label=text, **style)


def _counts_at(steps: Sequence[int], lines: Sequence[Line], name: str) -> Any:
    """A line with only an evaluation has no count of its own."""
    import numpy as np

    known, counts = zip(*[(step, count) for step, count in points(lines, name) if step], strict=True)
    return np.array(steps) * np.interp(steps, known, np.divide(counts, known))


def _style_axes(axes: "Axes", layout: Layout, from_zero: bool) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

    if layout.log_x:
        axes.set_xscale("log", nonpositive="mask")
    if layout.log_y and axes.dataLim.y1 > 0:
        axes.set_yscale("log", nonpositive="mask")
    elif from_zero:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log" and high < 100 * low:  # as a loss often is, with too few powers of ten to mark
            axis.set_major_locator(MaxNLocator(5) if high < 10 * low else LogLocator(subs=(1, 2, 5)))
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter("{x:g}")
    if not layout.log_x:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=layout.x != "epoch", steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter("{x:g}" if layout.x == "epoch" else EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _legend_below(axes: "Axes", labels: list[str], colors: list[Any], panels: int) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=color, label=f" {label}") for label, color in zip(labels, colors, strict=True)]
    if any(line.get_linestyle() == "--" for line in axes.lines):
        handles.append(Line2D([], [], color="grey", ls="--", marker="o", ms=4, lw=1, label=" valid"))
    columns = max(1, 70 * panels // (max(map(len, labels)) + 10))  # a panel is as wide as 70 characters
    place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": columns}
    axes.figure.legend(handles=handles, frameon=False, fontsize="small", **place)


def _without_math(text: str) -> str:
    return text.replace("$", r"\$")


def points(lines: Sequence[Line], name: str) -> list[tuple[int, float]]:
    values = ((line["step"], line.get(name)) for line in lines)
    return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]
