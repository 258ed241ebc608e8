"""A picture of the metrics of one run or several."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Line = Mapping[str, Any]


def _over_layers(prefix: str, pick: Callable[[list[Any]], float]) -> Callable[[Line], float | None]:
    def value(line: Line) -> float | None:
        values = [value for name, value in line.items() if name.startswith(prefix) and value is not None]
        return pick(values) if values else None

    return value


def _busiest(loads: list[list[float | None]]) -> float:
    return max((share or 0.0) * len(load) for load in loads for share in load)


# A panel with no values in any run is left out.
PANELS: dict[str, Callable[[Line], float | None]] = {
    "Loss (nats)": lambda line: line.get("loss"),
    "Exact answers (%)": lambda line: line.get("eval_exact_match"),
    "VQA accuracy (%)": lambda line: line.get("eval_vqa_official"),
    "Word error rate (%)": lambda line: line.get("eval_wer"),
    "Learning rate": lambda line: line.get("learning_rate"),
    "Gradient norm": lambda line: line.get("grad_norm"),
    "Tokens per second": lambda line: line.get("tokens_per_second"),
    "Busiest expert's load (1 is even)": _over_layers("expert_load/", _busiest),
    "Lowest router entropy (nats)": _over_layers("router_entropy/", min),
}


def draw_curves(runs: Mapping[str, Sequence[Line]]) -> bytes:
    """A PNG of the lines of metrics.jsonl, by run name. It uses no global state, so any thread may call."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    titles = [title for title, value in PANELS.items() if any(_points(lines, value) for lines in runs.values())]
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
            if place == 1 and (points := _points(lines, lambda line: line.get("eval_loss"))):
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


def _points(lines: Sequence[Line], value: Callable[[Line], float | None]) -> list[tuple[int, float]]:
    return [(line["step"], y) for line in lines if isinstance(y := value(line), int | float)]
