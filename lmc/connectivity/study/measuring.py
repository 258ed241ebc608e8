"""Connecting a study's runs, with each report kept in its folder so that it is measured once."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

import jax
from etils import epath

from lmc.connectivity.barriers import Report, connect
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.options import Alignment
from lmc.connectivity.request import Request
from lmc.training.provenance import lmc_version
from lmc.weights.storage import locate, write_file, writing


def measure(folder: str, refs: Sequence[str], request: Request) -> list[Report]:
    """A report for each alignment. A saved one serves if it came from the same weights, data, settings and lmc."""
    models = ComparedModels(refs, {}, request.splits[0], request.batches)
    scored = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(models.batches))).hexdigest()
    shared = {"lmc": lmc_version(), "weights": [source.fingerprint() for source in models.sources]}
    shared |= {"batches": scored, "points": str(request.points)}
    inputs = {options: json.dumps(shared | dataclasses.asdict(options)) for options in request.alignments}
    files = {options: locate(folder) / _file_name(options, models.split) for options in inputs}

    reports = {options: report for options in inputs if (report := _saved(files[options], inputs[options]))}
    if missing := [options for options in inputs if options not in reports]:
        for options, report in zip(missing, connect(models, missing, request.points), strict=True):
            reports[options] = report
            with writing(files[options]):
                write_file(files[options], json.dumps(report | {"inputs": inputs[options]}))
    return [reports[options] for options in inputs]


def _file_name(options: Alignment, split: str) -> str:
    words = [word for word in (options.method, options.parameterization, split) if word not in ("factors", "valid")]
    return "-".join(words) + ".json"


def _saved(file: epath.Path, inputs: str) -> Report | None:
    try:
        report: Report = json.loads(file.read_text())
        return report if report.pop("inputs") == inputs else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # absent or damaged, so it is measured again
        return None
