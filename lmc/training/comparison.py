"""Runs side by side: the options in which they differ, and their mean loss over seeds."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lmc.training.summary import Summary

SEEDS = ("seed", "init.seed")
# These say where a run's output goes, and nothing of what it is.
PLACES = ("run.dir", "run.save_dir", "run.fresh", "hosts.", "wandb.", "adapter.output", "answers.dir", "data.cache_")
FIGURES = ("step", "best_step", "best_loss", "test_loss", "measure", "seconds", "tokens", "flops")
MAX_TEXT = 32


class Seeds(NamedTuple):
    """Runs that differ only in their seeds, and whose losses can be compared."""

    runs: list[Summary]  # the finished ones, one for each seed
    left_out: int  # seeds with the same options and no finished, scored run

    @property
    def mean(self) -> float:
        return statistics.fmean(run.best_loss or 0.0 for run in self.runs)

    @property
    def std(self) -> float | None:
        return statistics.stdev(run.best_loss or 0.0 for run in self.runs) if len(self.runs) > 1 else None


def differing(runs: Sequence[Summary]) -> list[str]:
    """The options that have more than one value among the runs that have them, with the seeds last."""
    values = defaultdict(set)
    for run in runs:
        for name, value in run.options.items():
            values[name].add(repr(value))
    names = [name for name in values if len(values[name]) > 1 and not name.startswith(PLACES)]
    return sorted(names, key=lambda name: name in SEEDS)


def distinguishing(runs: Sequence[Summary], most: int) -> list[str]:
    """At most so many of the differing options, for a reader: not those that only follow from others."""
    names = differing(runs)
    given = {name for run in runs for name in (names if run.given is None else run.given)}
    if any(name.startswith("model.mla.") for name in given):  # which is how it is usually chosen
        given.add("model.attention")
    named = [name for name in names if name in given]
    needed: list[str] = []  # to tell the runs apart
    for name in [*named, *names]:
        before, after = ({_values(run, some) for run in runs} for some in (needed, [*needed, name]))
        if len(after) > len(before):
            needed.append(name)
    first = list(dict.fromkeys([*needed, *named]))[:most]
    return [name for name in names if name in first]


def _values(run: Summary, names: Iterable[str]) -> str:
    return repr([run.options.get(name) for name in names])


def loss_basis(run: Summary) -> tuple[Any, ...] | None:
    """Losses are comparable if these are equal: the targets that were scored, the data, tokenizer and objective."""
    objective = sorted((name, repr(value)) for name, value in run.options.items() if name.startswith("objective."))
    return (run.measure, run.data, *objective) if run.measure else None


def over_seeds(runs: Sequence[Summary]) -> list[Seeds]:
    others = [name for name in differing(runs) if name not in SEEDS]
    groups = defaultdict[Any, dict[str, Summary]](dict)
    tried, counted = defaultdict(set), defaultdict(set)
    for run in runs:
        options, seed = _values(run, others), _values(run, SEEDS)
        tried[options].add(seed)
        if run.status == "finished" and run.best_loss is not None and loss_basis(run):
            groups[options, loss_basis(run)].setdefault(seed, run)  # a copy of a run is no further sample
            counted[options].add(seed)
    return [Seeds([*group.values()], len(tried[options] - counted[options])) for (options, _), group in groups.items()]


def as_records(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    names = differing(runs)
    groups = {run.path: group for group in over_seeds(runs) for run in group.runs}
    records = []
    for run in runs:
        group = groups.get(run.path)
        record: dict[str, Any] = {"path": str(run.path), "status": run.status, "steps": run.options.get("optim.steps")}
        record |= {name: getattr(run, name) for name in FIGURES}
        record |= {"seeds": group and len(group.runs), "mean": group and group.mean, "std": group and group.std}
        record["error"] = run.error
        records.append(record | {"options": {name: run.options[name] for name in names if name in run.options}})
    return records


def short_names(runs: Sequence[Summary]) -> list[str]:
    """Their paths, without the folders that all share."""
    shared, parents = 0, [run.path.parts[:-1] for run in runs]
    while shared < min(map(len, parents)) and len({parts[shared] for parts in parents}) == 1:
        shared += 1
    return [os.path.join(*run.path.parts[shared:]) for run in runs]


def value_text(run: Summary, name: str) -> str:
    """An option's value, short enough for a cell or a legend. A path keeps its end."""
    if name not in run.options:
        return ""
    value = run.options[name]
    is_plain = isinstance(value, str) and value and value.isprintable()
    text = value if is_plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text if len(text) <= MAX_TEXT else f"...{text[3 - MAX_TEXT :]}"
