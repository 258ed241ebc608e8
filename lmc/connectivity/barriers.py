"""What `lmc connect` reports: loss and accuracy along the naive and the aligned path of each pair, and the barriers."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lmc.connectivity.alignment.align import align
from lmc.connectivity.alignment.plan import AlignmentPlan, make_plan
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.measurement import Scores, mean_scores, on_device
from lmc.connectivity.merge_methods import average
from lmc.connectivity.options import Alignment
from lmc.connectivity.routing import replay, routed_layers
from lmc.errors import RunError
from lmc.model.decoder import Decoder
from lmc.symmetry.slots import Weights

log = logging.getLogger(__name__)

Report = dict[str, Any]
Curves = dict[str, list[Scores]]  # along one path, by split
Mix = Callable[[Sequence[Weights], Sequence[float]], Weights]
PATHS = ("naive", "naive_folded", "aligned")
SERIES = (*PATHS, *(f"{path}_accuracy" for path in PATHS))  # each has a curve and a barrier
FLAT = 1e-4  # nats; a ratio to a smaller barrier would be one of rounding errors


def connect(models: ComparedModels, alignments: Sequence[Alignment], points: int) -> list[Report]:
    """A report for each split, and within it each alignment. At its top are means over the pairs, and their spread."""
    by_pair = [_pair(models, pair, alignments, points) for pair in itertools.combinations(range(len(models.refs)), 2)]
    steps = {source.step for source in models.sources}
    step = steps.pop() if len(steps) == 1 else None
    reports = []
    for (split, scored), options in itertools.product(models.scored.items(), alignments):
        pairs = [found[split, options] for found in by_pair]
        done = {"step": step, "split": split, "held_out": split != "train", "tokens": scored.tokens}
        done |= {"align": options.method, "parameterization": options.parameterization}
        reports.append(done | _summary(pairs) | {"t": np.linspace(0, 1, points).tolist(), "pairs": pairs})
    return reports


def _pair(
    models: ComparedModels, pair: tuple[int, int], alignments: Sequence[Alignment], points: int
) -> dict[tuple[str, Alignment], Report]:
    names = [models.refs[index] for index in pair]
    log.info("Connecting %s and %s.", *names)
    runs = [models.weights(index) for index in pair]

    def walk(model: Decoder, ends: Sequence[Weights], mix: Mix = average) -> Curves:
        """Evenly spaced points from A to B. All share one compiled function."""
        curves: Curves = {split: [] for split in models.scored}
        for t in np.linspace(0, 1, points):
            weights = on_device(mix(ends, [1 - t, t]))
            for split, scored in models.scored.items():
                curves[split].append(mean_scores(model, weights, scored.batches))
        if not np.isfinite(list(curves.values())).all():
            raise RunError(f"The loss is not finite somewhere between {names[0]} and {names[1]}.")
        return curves

    naive: dict[tuple[str, ...], Curves] = {}  # by the norms that are folded
    reports = {}
    for plans in _plans_by_fit(models, runs, alignments):
        ends, change, seconds, used = align(plans[0], runs, models.training, models.batches[0])
        plans = [replace(used, options=plan.options) for plan in plans]
        for plan in plans:
            if plan.products:
                plan.check_products(ends, models.batches[0])
        aligned = [walk(plan.path_model, ends, plan.mix) for plan in plans]
        replays = {
            (plan.options, split): replay(plan, ends, scored.batches)
            for plan, (split, scored) in itertools.product(plans, models.scored.items())
            if routed_layers(plan.model)
        }
        del ends
        for plan, curves in zip(plans, aligned, strict=True):
            paths = {"aligned": curves}
            for path, norms, form in (("naive", (), plan.loosen), ("naive_folded", tuple(plan.norms), plan.fold)):
                if norms not in naive:
                    naive[norms] = walk(plan.model, [form(run) for run in runs])
                paths[path] = naive[norms]
            fit = plan.report() | {"output_change": change, "align_seconds": seconds}
            for split in models.scored:
                numbers = _numbers({path: paths[path][split] for path in PATHS})
                numbers["routing"] = _routing(numbers["aligned_curve"], replays.get((plan.options, split)))
                reports[split, plan.options] = {"a": names[0], "b": names[1]} | numbers | fit
    return reports


def _plans_by_fit(
    models: ComparedModels, runs: Sequence[Weights], alignments: Sequence[Alignment]
) -> list[list[AlignmentPlan]]:
    """Plans that end in the same weights, together. Only `learned` depends on the path's parameterisation."""
    groups: dict[Alignment, list[AlignmentPlan]] = {}
    for options in alignments:
        fit = options if options.method == "learned" else replace(options, parameterization="factors")
        plan = make_plan(models.model, runs, options, models.config.data.eval_row_length)
        groups.setdefault(fit, []).append(plan)
    return list(groups.values())


def barrier(curve: Sequence[float]) -> float:
    """The most by which the losses rise above the chord between their ends. The ends count, so it is never negative."""
    return float(np.max(curve - np.linspace(curve[0], curve[-1], len(curve))))


def _numbers(paths: dict[str, list[Scores]]) -> Report:
    numbers: Report = {}
    for path, curve in paths.items():
        numbers[f"{path}_barrier"] = barrier([point.loss for point in curve])
        numbers[f"{path}_accuracy_barrier"] = barrier([1 - point.accuracy for point in curve])
    numbers["ratio"] = _ratio(numbers)
    for path, curve in paths.items():
        numbers[f"{path}_curve"] = [point.loss for point in curve]
        numbers[f"{path}_accuracy_curve"] = [point.accuracy for point in curve]
    return numbers


def _routing(curve: Sequence[float], replayed: dict[str, float] | None) -> dict[str, float] | None:
    """How far the middle of the aligned path lies above the chord, with its own routing and with its ends'."""
    if replayed is None:
        return None
    chord = (curve[0] + curve[-1]) / 2
    excess = {"own": curve[len(curve) // 2] - chord, "replayed": replayed["loss"] - chord}
    return excess | {"agreement": replayed["agreement"]}


def _summary(pairs: Sequence[Report]) -> Report:
    summary: Report = {}
    for name in SERIES:
        barriers = [pair[f"{name}_barrier"] for pair in pairs]
        summary |= {f"{name}_barrier": float(np.mean(barriers)), f"{name}_barrier_std": _deviation(barriers)}
    summary |= {"ratio": _ratio(summary), "ratio_std": _deviation([pair["ratio"] for pair in pairs])}
    for name in SERIES:
        summary[f"{name}_curve"] = np.mean([pair[f"{name}_curve"] for pair in pairs], 0).tolist()
    routing = [pair["routing"] for pair in pairs]
    summary["routing"] = routing[0] and {key: float(np.mean([own[key] for own in routing])) for key in routing[0]}
    return summary


def _deviation(values: Sequence[Any]) -> float | None:
    return None if len(values) < 2 or None in values else float(np.std(values, ddof=1))


def _ratio(report: Report) -> float | None:
    return report["aligned_barrier"] / report["naive_barrier"] if report["naive_barrier"] > FLAT else None
