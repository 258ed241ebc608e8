"""Finding the run folders under a place. This writes nothing, and needs no JAX."""

import logging
import os
from collections.abc import Iterator, Sequence

from etils import epath

from lmc.errors import UserError
from lmc.weights.run_status import FAILURE
from lmc.weights.storage import is_remote, listing, locate, reading

log = logging.getLogger(__name__)

SIGNS = {"config.yaml", "metrics.jsonl", "history.jsonl", "checkpoints", "tokenizer"}
OWN_FOLDERS = ("checkpoints", "tokenizer", "kept-", "tensorboard", "profile", "answers")


def find_runs(places: Sequence[str]) -> list[epath.Path]:
    """The run folders in or under these places, each once."""
    seen = set[str]()
    return [path for place in places for path in _walk(locate(place), seen)]


def _walk(folder: epath.Path, seen: set[str]) -> Iterator[epath.Path]:
    real = str(folder) if is_remote(folder) else os.path.realpath(folder)  # a link may lead in a circle
    if real in seen:
        return
    seen.add(real)
    try:
        with reading(folder):
            names = listing(folder)
    except UserError as error:
        log.warning("%s", str(error).partition(". ")[0])
        return
    is_run = FAILURE in names or len(SIGNS.intersection(names)) > 1
    if is_run:
        yield folder
    for name in names:
        is_own = is_run and (name.startswith(OWN_FOLDERS) or name.endswith((".yaml", ".json", ".jsonl", ".png")))
        if not (is_own or name.startswith(".")) and (is_remote(folder) or os.path.isdir(folder / name)):
            yield from _walk(folder / name, seen)
