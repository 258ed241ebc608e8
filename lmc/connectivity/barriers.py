"""What `lmc connect` reports: the losses along the naive and the aligned path of each pair, and their barriers."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.connectivity.alignment.align import align
from lmc.connectivity.alignment.plan import make_plan
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.measurement import mean_loss
from lmc.connectivity.merge_methods import average
from lmc.connectivity.options import Alignment
from lmc.errors import RunError
from lmc.model.decoder import Decoder
from lmc.symmetry.slots import Weights

log = logging.getLogger(__name__)

Report = dict[str, Any]
PATHS = ("naive", "naive_folded", "aligned")
FLAT = 1e-4  # nats; a ratio to a smaller barrier would be one of rounding errors


def connect(models: ComparedModels, alignments: Sequence[Alignment], points: int) -> list[Report]:
    """A report for each alignment. At its top are means over the pairs, and their standard deviations."""
    by_pair = [_pair(models, pair, alignments, points) for pair in itertools.combinations(range(len(models.refs)), 2)]
    facts = {"t": np.linspace(0, 1, points).tolist(), "split": models.split, "tokens": models.tokens}
    return [
        _summary(pairs) | facts | {"align": options.method, "pairs": list(pairs)}
        for options, pairs in zip(alignments, zip(*by_pair, strict=True), strict=True)
    ]


def _pair(models: ComparedModels, pair: tuple[int, int], alignments: Sequence[Alignment], points: int) -> list[Report]:
    names = [models.refs[index] for index in pair]
    log.info("Connecting %s and %s.", *names)
    runs, reports = [models.weights(index) for index in pair], []
    naive: dict[tuple[str, ...], list[float]] = {}  # by the norms that are folded
    for options in alignments:
        plan = make_plan(models.model, runs, options, models.config.data.eval_row_length)
        ends, change, seconds = align(plan, runs, models.training, models.batches[0])
        curves = {"aligned": _curve(plan.path_model, ends[0], ends[1], models.batches, points, plan.mix)}
        del ends
        for path, norms, form in (("naive", (), plan.loosen), ("naive_folded", tuple(plan.norms), plan.fold)):
            if norms not in naive:
                naive[norms] = _curve(plan.model, form(runs[0]), form(runs[1]), models.batches, points)
            curves[path] = naive[norms]
        if not all(math.isfinite(loss) for curve in curves.values() for loss in curve):
            raise RunError(f"The loss is not finite somewhere between {names[0]} and {names[1]}.")
        report: Report = {"a": names[0], "b": names[1]} | {f"{path}_barrier": barrier(curves[path]) for path in PATHS}
        report["ratio"] = _ratio(report)
        report |= {f"{path}_curve": curves[path] for path in PATHS}
        reports.append(report | plan.report() | {"output_change": change, "align_seconds": seconds})
    return reports


def _curve(
    model: Decoder, a: Weights, b: Weights, batches: Sequence[Batch], points: int, mix: Any = average
) -> list[float]:
    """The loss at evenly spaced points from A to B. All share one compiled function."""
    return [mean_loss(model, mix([a, b], [1 - t, t]), batches) for t in np.linspace(0, 1, points)]


def barrier(curve: Sequence[float]) -> float:
    """The most by which the losses rise above the chord between their ends. The ends count, so it is never negative."""
    return float(np.max(curve - np.linspace(curve[0], curve[-1], len(curve))))


def _summary(pairs: Sequence[Report]) -> Report:
    summary: Report = {}
    for path in PATHS:
        barriers = [pair[f"{path}_barrier"] for pair in pairs]
        summary[f"{path}_barrier"] = float(np.mean(barriers))
        summary[f"{path}_barrier_std"] = float(np.std(barriers, ddof=1)) if len(pairs) > 1 else None
    summary["ratio"] = _ratio(summary)
    return summary | {f"{path}_curve": np.mean([pair[f"{path}_curve"] for pair in pairs], 0).tolist() for path in PATHS}


def _ratio(report: Report) -> float | None:
    return report["aligned_barrier"] / report["naive_barrier"] if report["naive_barrier"] > FLAT else None


def spread(report: Report, path: str) -> str:
    """A barrier as text, with its deviation if it is a mean."""
    deviation = report.get(f"{path}_barrier_std")
    return f"{report[f'{path}_barrier']:.3f}" + ("" if deviation is None else f" ± {deviation:.3f}")
