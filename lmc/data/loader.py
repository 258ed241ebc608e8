"""Opens a run's data: finds its sources, chooses its tokenizer and fits the length of its rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import DiskCache
from lmc.data.encode import ExampleEncoder
from lmc.data.opened import Data
from lmc.data.options import check_options, format_context, picked, slot_layout, source_opener
from lmc.data.rows.split_rows import RowOptions, SplitRows
from lmc.data.sources.corpora import RULES
from lmc.data.sources.opening import SourceOpener
from lmc.data.sources.splits import SPLIT_NAMES, VALID_SET, WINDOWED, DataSource
from lmc.data.token_cache import SplitTokens
from lmc.data.tokenizer_choice import new_tokenizer, trained_tokenizer
from lmc.data.tokenizers import BYTES, END, Tokenizer
from lmc.data.tokens.agreement import check_tokenizer, own_tokenizer, without_applied
from lmc.data.tokens.opening import holds_tokens, open_tokens
from lmc.data.tokens.stored_rows import StoredRows
from lmc.errors import UserError

log = logging.getLogger(__name__)

MULTIPLE = 128  # of a fitted length, which every attention kernel and mesh can divide
LONGEST = 8192  # One stray record must not make every row too large for the devices.


def open_data(
    config: DataConfig,
    seed: int,
    tokenizer: Tokenizer | None = None,
    splits: Sequence[str] | None = None,
    whole_file: bool = False,
    model: ModelConfig | None = None,
    pairs: bool = False,
    valid_sets: bool = False,
) -> Data:
    """Find, tokenise and check the data, so that every fault in it is raised here.

    A given `tokenizer`, from a base model or a saved run, is used in place of a new one. Only `splits` must exist and
    are read; by default they are `train` and any others. With `whole_file`, a lone file is all `valid`.
    With `valid_sets`, or by default, each of `data.valid` is a further split.
    Records may have the kinds of media that `model` reads. The result's `config` has the rows' fitted length.
    With `pairs`, rows hold both sides of whole preference pairs.
    """
    cache, model = DiskCache(config.cache_dir), model or ModelConfig()
    opener = source_opener(config, cache, list(model.slot_tokens), whole_file=whole_file)
    sources = [source for place in config.sources for source in _sources(opener, config, *place)]
    present = [split for split in SPLIT_NAMES if any(split in source.splits for source in sources)]
    wanted = list(splits or (present if whole_file else dict.fromkeys(["train", *present])))
    _check_splits(sources, present, wanted)
    named = config.valid_sources if valid_sets or not splits else {}
    further = [source for name, place in named.items() for source in _valid_set(opener, config, name, *place)]
    sets = [VALID_SET + name for name in named]
    if pairs:
        _check_pairs(sources + further, wanted + sets)
    training, every = "train" in wanted, sources + further
    check_options(without_applied(config, every) if training else config, every, training, list(model.slot_tokens))
    tokenizer = run_tokenizer(config, model, sources, tokenizer, cache, pairs=pairs)
    check_tokenizer(config, every, tokenizer)
    tokens_of = _tokens_with(config, model, tokenizer, pairs)

    def rows_of(name: str, config: DataConfig) -> Iterator[SplitRows]:
        scoring = name != "train"
        length = config.eval_row_length if scoring else config.length
        for number, source in enumerate(every):
            if name in source.splits:
                tokens = tokens_of(source, source.splits[name], length=length, scoring=scoring)
                in_order = source.dataset in RULES and source.dataset != "lm1b"
                shuffled = not scoring and (not in_order if config.shuffle is None else config.shuffle)
                kind = StoredRows if tokens.split.stored else SplitRows
                yield kind(tokens, picked(RowOptions, config), seed + (number << 32) if shuffled else None, cache)

    measured: dict[int, SplitRows] = {}
    if "train" in wanted and config.fits_length:
        widest = config.replace({"length": max(config.length, longest_row(model))})
        measured = {n: rows for n, rows in enumerate(rows_of("train", widest)) if rows.split.kind not in WINDOWED}
    if measured:
        config = config.replace({"length": _fitted_length(list(measured.values()), config.length)})
    rows = {split: list(rows_of(split, config)) for split in present + sets}
    for number, wide in measured.items():  # The tokens are the same at the fitted length.
        rows["train"][number].arrays = wide.arrays
    data = Data(config, ExampleEncoder(tokenizer, slot_layout(config, model)), rows, wanted + sets)
    cache.trim(config.cache_gb)
    return data


def _sources(opener: SourceOpener, config: DataConfig, dataset: str, path: str, weight: float) -> list[DataSource]:
    if holds_tokens(dataset, path):
        return [open_tokens(path, weight, config, opener.whole_file)]
    return list(opener.open(dataset, path, weight))


def _valid_set(opener: SourceOpener, config: DataConfig, name: str, dataset: str, path: str) -> list[DataSource]:
    """All of data with one split, or else the split that validates, or the test split."""
    sources = _sources(opener.for_valid_set(dataset, path), config, dataset, path, 1.0)
    first = sources[0].splits
    split = "test" if "test" in first and ("valid" not in first or first["valid"].held_out) else "valid"
    return [own._replace(splits={VALID_SET + name: own.splits[split]}) for own in sources if split in own.splits]


def _check_splits(sources: Sequence[DataSource], present: Sequence[str], wanted: Sequence[str]) -> None:
    """Every source must train, but one that validates or tests is enough."""
    for split in wanted:
        lacking = [source for source in sources if split not in source.splits]
        if split not in present or (split == "train" and lacking):
            fix = ". In a folder, name the training files train.*" * (split == "train")
            raise UserError(f"{lacking[0].path} has no {split} split, only {' and '.join(lacking[0].splits)}{fix}")


def _check_pairs(sources: Sequence[DataSource], wanted: Sequence[str]) -> None:
    for split in [source.splits[name] for source in sources for name in wanted if name in source.splits]:
        if split.stored:
            raise UserError(f"The objective needs preference pairs, which tokens cannot hold: {split.name}")
        if split.kind != "chat":
            raise UserError(
                f"The objective needs preference pairs, and {split.name} is read as {split.kind}. "
                "Give --dataset chat, and records with 'chosen' and 'rejected'."
            )


def _tokens_with(
    config: DataConfig, model: ModelConfig, tokenizer: Tokenizer, pairs: bool
) -> Callable[..., SplitTokens]:
    context = format_context(config, model, tokenizer, asking=False, pairs=pairs)
    encoder = ExampleEncoder(tokenizer, slot_layout(config, model))
    options: dict[str, Any] = {"field_map": config.fields, "skip_bad": config.skip_bad, "workers": config.workers}
    return partial(SplitTokens, context=context, encoder=encoder, **options)


def run_tokenizer(
    config: DataConfig,
    model: ModelConfig,
    sources: Sequence[DataSource],
    given: Tokenizer | None,
    cache: DiskCache,
    *,
    pairs: bool = False,
) -> Tokenizer:
    """The one that is `given`, or that shards carry, or else a new one. It has the special tokens."""
    if given and config.tokenizer in {"char", "byte"} - {given.unit}:
        raise UserError(f"data.tokenizer is {config.tokenizer}, but the model has its own tokenizer: leave it out")
    tokenizer = given or own_tokenizer(config, sources)
    if tokenizer is None and config.bpe_size:
        as_bytes = _tokens_with(config, model, BYTES.with_tokens([END, *config.special_tokens]), pairs)
        trained = [as_bytes(source, source.splits["train"], length=0, scoring=False) for source in sources]
        tokenizer = trained_tokenizer(config.bpe_size, trained, cache)
    elif tokenizer is None:
        frames = "".join(task.prompt_template for task in config.task_templates)
        tokenizer = new_tokenizer(config.tokenizer, config.revision_of, sources, frames, cache)
    return tokenizer.with_tokens(config.special_tokens)


def longest_row(model: ModelConfig) -> int:
    """The most to which rows are fitted."""
    return min(model.max_positions or LONGEST, LONGEST)


def _fitted_length(trained: Sequence[SplitRows], least: int) -> int:
    """The length of rows that hold each of these chats and tasks, so that no default cuts an answer off."""
    choose = "choose the length of a row with --tgt_len N. A longer record then loses its end."
    for rows in trained:
        if rows.split.stream:
            raise UserError(f"The longest record of {rows.source.path} cannot be known, as it is a stream: {choose}")
        facts = rows.arrays.facts
        if facts["overlong"]:
            raise UserError(
                f"In {rows.split.name}, {facts['overlong']:,} record(s) do not fit a row of {rows.tokens.length:,} "
                f"tokens, the longest that is chosen for this model. The first: {facts['first_overlong']}. Shorten or "
                f"remove them, or {choose}"
            )
    longest = max(rows.arrays.facts["longest"] for rows in trained)
    if longest <= least:
        return least
    length = min(-(-longest // MULTIPLE) * MULTIPLE, trained[0].tokens.length)
    log.info("Rows have %d tokens, to hold the longest record. --tgt_len sets another length.", length)
    return length
