"""Which part of the data `lmc eval` scores, and whether the model is known not to have trained on it."""

import logging
import os
from contextlib import suppress
from functools import cache, partial

from lmc.config import Config
from lmc.config.data import DataConfig
from lmc.data.listing import is_one_file
from lmc.data.loader import open_data
from lmc.data.opened import Data
from lmc.data.sources.holdout import REPEATED
from lmc.errors import UserError
from lmc.weights.source import Source

log = logging.getLogger(__name__)

PLACES = ("dataset", "path", "mixture")
# The other options that say which records there are, and which of them validate.
READING = (
    *("subset", "splits", "holdout", "skip_other_files", "text_field", "field_map", "streaming", "stream_buffer"),
    *("revisions", "skip_bad", "skip_sample_loader", "media_root", "caption_prompts", "cache_dir", "documents"),
)


def open_scored(config: Config, source: Source, split: str | None, pairs: bool) -> tuple[Data, str, bool | None]:
    """The data, the part to score, and True if the run trained on just the rest of it (None if nothing is known).

    The part is the `split` asked for, or else "all" of a new file, or else what validates.
    """
    opened = partial(open_data, config.data, 0, source.tokenizer, model=source.model, pairs=pairs, valid_sets=True)
    path, own = config.data.path, _has_the_runs_paths(config.data, source)
    one_file, unchanged = is_one_file(path), cache(lambda: _trains_alike(config.data, source))
    if one_file and not (split or own or unchanged()):
        log.info("Scoring all of %s.", path)
        return opened(["valid"], whole_file=True), "all", None

    scored, name = split or "valid", path or "the mixture"
    data = opened([scored])
    parts = data.parts(scored)
    cut_off = one_file or any(part.held_out for part in parts)
    if cut_off and own and not split and source.trained_on and not unchanged():
        raise UserError(
            f"{name} no longer gives the data that {source.name} trained on, so the part of it that validates now may "
            "have been trained on. Give --data-path the original, or new data. --split valid scores that part anyway."
        )
    if not (cut_off and unchanged()) or any(REPEATED in part.name for part in parts):
        log.info("Scoring the %s split of %s.", scored, name)
        return data, scored, None
    tail = one_file and parts[0].held_out == "tail" and not config.data.streaming
    log.info("Scoring the held-out %s of %s.", "last tenth" if tail else f"{scored} split", name)
    return data, scored, True


def _paths(config: DataConfig) -> set[str]:
    return {os.path.realpath(os.path.expanduser(path)) for _, path, _ in config.sources}


def _has_the_runs_paths(config: DataConfig, source: Source) -> bool:
    return bool(source.config and _paths(config) <= _paths(source.config.data))


def _trains_alike(config: DataConfig, source: Source) -> bool:
    """Whether this data, under its old name or a new one, would give the run the fingerprint that it has."""
    if not (source.config and source.trained_on):
        return False
    names = READING if _has_the_runs_paths(config, source) else (*READING, *PLACES)
    same = source.config.data.replace({name: getattr(config, name) for name in names})
    same = same.replace({"mixture": ()}) if same.path else same
    # Whether it took pairs is found by trial, since its objective may be a plug-in that is not here.
    for pairs in (False,) if source.config.objective.name == "next_token" else (False, True):
        with suppress(UserError):  # the run could not have trained on it
            data = open_data(same, 0, source.tokenizer, ["train"], model=source.model, pairs=pairs)
            if data.fingerprint == source.trained_on:
                return True
    return False
