"""Runs as a table for a reader, with a second one of their means over seeds."""

from collections.abc import Sequence
from datetime import timedelta

from lmc.text_tables import aligned, cell
from lmc.training.comparison import SEEDS, differing, distinguishing, loss_basis, over_seeds, short_names, value_text
from lmc.training.summary import Summary

MAX_OPTIONS = 6  # columns


def table(runs: Sequence[Summary]) -> str:
    options, names = distinguishing(runs, MAX_OPTIONS), short_names(runs)
    kinds = list(dict.fromkeys(filter(None, map(loss_basis, runs))))

    def described(run: Summary, columns: Sequence[str]) -> dict[str, str]:
        kind = loss_basis(run)
        data = f"#{kinds.index(kind) + 1}" if kind and len(kinds) > 1 else ""
        return {name: value_text(run, name) for name in columns} | {"data": data}

    # A sweep's folders already spell their options out.
    unsaid = [
        option
        for option in options
        if not all(f"{option}={value_text(run, option)}" in run.path.name.split(",") for run in runs)
    ]
    rows = [{"run": name} | described(run, unsaid) | _progress(run) for name, run in zip(names, runs, strict=True)]
    parts, groups = [_with_header(rows)], over_seeds(runs)
    if any(len(group.runs) + group.left_out > 1 for group in groups):
        rows = []
        for group in groups:
            seeds = f"{len(group.runs)}" + f" of {len(group.runs) + group.left_out}" * bool(group.left_out)
            figures = {"seeds": seeds, "mean best loss": cell(group.mean, ".4f"), "std": cell(group.std, ".4f")}
            rows.append(described(group.runs[0], [name for name in options if name not in SEEDS]) | figures)
        parts.append(_with_header(rows))
    notes = [f"{name}: {run.error}" for name, run in zip(names, runs, strict=True) if run.error]
    if len(kinds) > 1:
        notes.append("Runs with another number under data had other data, tokenizers or objectives: compare with care.")
    if any(run.options.get("run.eval_batches") and run.best_loss is not None for run in runs):
        notes.append("* Evaluations were capped, by run.eval_batches.")
    if others := [name for name in differing(runs) if name not in options]:
        notes.append(f"They also differ in {', '.join(others[:3])}{', ...' * (len(others) > 3)}; --csv shows all.")
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _progress(run: Summary) -> dict[str, str]:
    steps, loss = run.options.get("optim.steps"), cell(run.best_loss, ".4f")
    return {
        "status": run.status,
        "step": cell(run.step, "d") + f"/{steps}" * (steps not in (None, run.step) and run.step is not None),
        "best loss": loss + "*" * bool(loss and run.options.get("run.eval_batches")),
        "test loss": cell(run.test_loss, ".4f"),
        "time": "" if run.seconds is None else str(timedelta(seconds=round(run.seconds))),
        "tokens": cell(run.tokens, ",.0f"),
        "FLOPs": cell(run.flops, ".2e"),
    }


def _with_header(rows: Sequence[dict[str, str]]) -> str:
    """Under a header, and without the columns that are empty."""
    columns = [[name, *(row[name] or "-" for row in rows)] for name in rows[0] if any(row[name] for row in rows)]
    return aligned(list(zip(*columns, strict=True)))
