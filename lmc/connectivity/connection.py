"""What `lmc connect` and `lmc.connect` do: measure every combination that is asked for, and write the files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from lmc.connectivity import figure, tables
from lmc.connectivity.barriers import Report, connect
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.request import Request
from lmc.errors import UserError
from lmc.spreadsheet import as_csv
from lmc.weights.run_ref import split_ref
from lmc.weights.run_source import is_run, parse_ref
from lmc.weights.source import Source
from lmc.weights.storage import locate, write_new, writing


def measure(refs: Sequence[str | Source], overrides: Mapping[str, Any], request: Request, out: str | None) -> Report:
    """The first combination's report, with all of them under `results`. `out` is made first, so that it fails early."""
    groups = _at_steps(refs, request.steps) if request.steps else [refs]
    models = ComparedModels(groups[0], overrides, request.splits, request.batches)
    if out is not None:
        with writing(locate(out), UserError):
            locate(out).mkdir(parents=True, exist_ok=True)
    results = connect(models, request.alignments, request.points)
    for group in groups[1:]:
        results += connect(models.on_same_data(group), request.alignments, request.points)
    return results[0] | {"results": results}


def _at_steps(refs: Sequence[str | Source], steps: Sequence[int | str]) -> list[list[str]]:
    """The runs' checkpoints at each of these steps."""
    kept = {}
    for ref in refs:
        if not isinstance(ref, str) or not is_run(ref) or parse_ref(ref)[1]:
            name = ref if isinstance(ref, str) else f"The loaded model {ref.name}"
            raise UserError(f"--steps chooses among the checkpoints of run folders. {name} is not one.")
        kept[ref] = parse_ref(ref)[0].steps()
    shared = sorted(set.intersection(*map(set, kept.values())))
    wanted = shared if "all" in steps else steps
    missing = [step for step in wanted if step not in shared]
    if missing or not wanted:
        which = f"of step {missing[0]}" if missing else "of any step"
        have = "; ".join(f"{ref} has {', '.join(map(str, own)) or 'none'}" for ref, own in kept.items())
        raise UserError(f"The runs share no checkpoint {which}: {have}. --run.keep_every keeps more.")
    return [[f"{split_ref(str(ref))[0].rstrip('/')}@{step}" for ref in refs] for step in wanted]


def write(report: Report, out: str) -> list[epath.Path]:
    """The report, its numbers and its figure, under names that replace no other result."""
    results = report["results"]
    if len({result["step"] for result in results}) > 1:
        pictures = figure.draw_barriers(tables.grouped(results), "step", "step", accuracy=True)
    else:
        pictures = figure.draw_paths(tables.grouped(results), accuracy=True)
    files = {"connectivity.json": json.dumps(report, indent=1).encode()}
    files |= {f"connectivity.{kind}": picture for kind, picture in pictures.items()}
    files["connectivity.csv"] = as_csv([row for result in results for row in tables.curve_rows(result)]).encode()
    files["connectivity-barriers.csv"] = as_csv(list(map(tables.barrier_row, results))).encode()
    with writing(locate(out), UserError):
        return write_new({locate(out) / name: content for name, content in files.items()})
