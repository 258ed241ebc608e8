"""A picture of the metrics of one run or several."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

Line = Mapping[str, Any]

# Each panel's title, and the value that it draws. A panel with no values in any run is left out.
PANELS = {
    "Loss (nats)": "loss",
    "Exact answers (%)": "eval_exact_match",
    "VQA accuracy (%)": "eval_vqa_official",
    "Word error rate (%)": "eval_wer",
    "Learning rate": "learning_rate",
    "Gradient norm": "grad_norm",
    "Tokens per second": "tokens_per_second",
    "Busiest expert's load (1 is even)": "expert_load_max",
    "Lowest router entropy (nats)": "router_entropy_min",
}
DRAWN = ("step", "eval_loss", "eval_capped_batches", *PANELS.values())


def drawn_part(line: Line) -> dict[str, Any]:
    """The few values that the picture needs from a line of metrics."""
    values = {name: line[name] for name in DRAWN if name in line}
    if entropies := _by_layer(line, "router_entropy/"):
        values["router_entropy_min"] = min(entropies)
    if "expert_load_max" not in line and (loads := _by_layer(line, "expert_load/")):
        values["expert_load_max"] = max((share or 0.0) * len(load) for load in loads for share in load)
    return values


def _by_layer(line: Line, prefix: str) -> list[Any]:
    return [value for name, value in line.items() if name.startswith(prefix) and value is not None]


def draw_curves(runs: Mapping[str, Sequence[Line]]) -> bytes:
    """A PNG of each line's `drawn_part`, by run name. It uses no global state, so any thread may call."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    titles = [title for title, key in PANELS.items() if any(_points(lines, key) for lines in runs.values())]
    titles = list(dict.fromkeys([next(iter(PANELS)), *titles]))
    columns = min(len(titles), 3 if len(titles) > 4 else 2)
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.3 * rows))
    figure.subplots_adjust(0.15 / columns, 0.16 / rows, 0.98, 1 - 0.11 / rows, wspace=0.24, hspace=0.4)
    for place, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel="step")
        for number, (name, lines) in enumerate(runs.items()):
            prefix = " " + name.replace("$", r"\$") + ", " if len(runs) > 1 else ""
            if points := _points(lines, PANELS[title]):
                marker = "." if len(points) == 1 else None
                axes.plot(*zip(*points, strict=True), color=f"C{number}", lw=1.2, marker=marker, label=f"{prefix}train")
            if place == 1 and (points := _points(lines, "eval_loss")):
                capped = " (capped)" if any("eval_capped_batches" in line for line in lines) else ""
                color = f"C{number}" if len(runs) > 1 else "C1"
                axes.plot(*zip(*points, strict=True), "o--", color=color, ms=4, lw=1, label=f"{prefix}valid{capped}")
        if place > 1:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        elif axes.lines:
            axes.legend(frameon=False, fontsize="small")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _points(lines: Sequence[Line], name: str) -> list[tuple[int, float]]:
    values = ((line["step"], line.get(name)) for line in lines)
    return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]
