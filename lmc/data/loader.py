"""A run's data: its tokenizer, the rows of every training step, and the rows that score each split."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import DiskCache
from lmc.data.encode import ExampleEncoder
from lmc.data.fingerprint import data_fingerprint, hash_of
from lmc.data.media.files import KINDS, MediaRoot
from lmc.data.options import check_options, format_context, picked, slot_layout
from lmc.data.records import Record
from lmc.data.report import REDUCED, SKIPPED, TOO_LONG, TRUNCATED, Report
from lmc.data.rows.collate import Collator
from lmc.data.rows.lanes import Laned
from lmc.data.rows.order import Draws, Mixture, Undecoded, gather
from lmc.data.rows.prefetch import TrainBatches
from lmc.data.rows.split_rows import RowOptions, SplitRows
from lmc.data.sampling import consecutive
from lmc.data.sources.corpora import RULES
from lmc.data.sources.opening import SourceOpener
from lmc.data.sources.splits import SPLIT_NAMES, VALID_SET, WINDOWED, DataSource, Split
from lmc.data.templates import EXTENDED, template_name
from lmc.data.token_cache import SplitTokens
from lmc.data.tokenizer_choice import new_tokenizer, trained_tokenizer
from lmc.data.tokenizers import BYTES, END, Tokenizer
from lmc.data.tokens.agreement import check_tokenizer, own_tokenizer, without_applied
from lmc.data.tokens.opening import holds_tokens, open_tokens, open_valid_tokens
from lmc.data.tokens.order import ColumnMixture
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
) -> "Data":
    """Find, tokenise and check the data, so that every fault in it is raised here.

    A given `tokenizer`, from a base model or a saved run, is used in place of a new one. Only `splits` must exist and
    are read; by default they are `train` and any others. With `whole_file`, a lone file is all `valid`.
    With `valid_sets`, or by default, each of `data.valid` is a further split.
    Records may have the kinds of media that `model` reads. The result's `config` has the rows' fitted length.
    With `pairs`, rows hold both sides of whole preference pairs.
    """
    cache, model = DiskCache(config.cache_dir), model or ModelConfig()
    opener = picked(SourceOpener, config, cache=cache, media_kinds=list(model.slot_tokens), whole_file=whole_file)
    sources, further = list[DataSource](), list[DataSource]()
    for dataset, path, weight in config.sources:
        stored = holds_tokens(dataset, path)
        sources += [open_tokens(path, weight, config, whole_file)] if stored else opener.open(dataset, path, weight)
    present = [split for split in SPLIT_NAMES if any(split in source.splits for source in sources)]
    wanted = list(splits or (present if whole_file else dict.fromkeys(["train", *present])))
    for split in wanted:
        lacking = [source for source in sources if split not in source.splits]
        if split not in present or (split == "train" and lacking):
            fix = ". In a folder, name the training files train.*" * (split == "train")
            raise UserError(f"{lacking[0].path} has no {split} split, only {' and '.join(lacking[0].splits)}{fix}")
    named = config.valid_sources if valid_sets or not splits else {}
    for name, (dataset, path) in named.items():
        stored = holds_tokens(dataset, path)
        further += [open_valid_tokens(name, path, config)] if stored else opener.open_valid(name, dataset, path)
    sets = [VALID_SET + name for name in named]
    for part in (
        source.splits[split] for source in sources + further for split in wanted + sets if split in source.splits
    ):
        if pairs and part.stored:
            raise UserError(f"The objective needs preference pairs, which tokens cannot hold: {part.name}")
        if pairs and part.kind != "chat":
            raise UserError(
                f"The objective needs preference pairs, and {part.name} is read as {part.kind}. "
                "Give --dataset chat, and records with 'chosen' and 'rejected'."
            )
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


class Data:
    """See `open_data`. The rows of step n depend only on the data, the seed and n."""

    def __init__(
        self, config: DataConfig, encoder: ExampleEncoder, rows: Mapping[str, Sequence[SplitRows]], wanted: list[str]
    ) -> None:
        self.config, self.tokenizer, self.splits = config, encoder.tokenizer, tuple(rows)
        self._rows, self._wanted, self._layout = rows, wanted, encoder.layout
        self._pairs = any(own.tokens.context.pairs for split in rows.values() for own in split)
        self._collator = Collator(encoder.layout, config.workers, config.skip_bad)
        self.slots, self.target_bytes = lru_cache(self._slots), lru_cache(self._target_bytes)
        for own in rows.get("train", ()):
            own.share = self._share(own)
        # Every split is read before any is found too short, since a fault in a record may be the cause.
        for report in [own.report(split) for split in wanted for own in rows[split]]:
            report.check_targets()
        if "train" in wanted and config.prompt_format and (config.prompt_format == "none") == bool(self.prompt_format):
            raise UserError(
                f"data.prompt_format {config.prompt_format} does not apply to this data. Chats need a layout, and a "
                "prompt and completion get none: to make them a chat, give --data.field_map instruction=prompt"
            )
        self.valid_sets = {split.removeprefix(VALID_SET): split for split in rows if split.startswith(VALID_SET)}
        if self.valid_sets and "valid" in wanted and rows["valid"][1:]:
            for name in sorted(self.valid_sets.keys() & self.eval_rows("valid").keys()):
                raise UserError(
                    f"data.valid: eval_loss/{name} is the loss of a source of the mixture. Choose another name"
                )
        per_epoch = self._draws(None).per_epoch if "train" in wanted else None  # A stream's length is unknown.
        self.steps_per_epoch = per_epoch and per_epoch / config.batch_size

    @cached_property
    def fingerprint(self) -> str:
        """Stands for the training tokens, their weights and the tokenizer, wherever the files lie."""
        trained = self._rows.get("train", ())
        sources = ((rows.arrays.digest, rows.split.stream and rows.split.key, self._share(rows)) for rows in trained)
        return data_fingerprint(self.tokenizer.fingerprint, sources)

    @property
    def prompt_format(self) -> str | None:
        """The template of the chats that train, if any do."""
        facts = [rows.arrays.facts for rows in self._rows.get("train", ())]
        chats = [own.get("prompt_format") for own in facts if any(own["formats"].values())]  # Shards name theirs.
        return chats[0] or template_name(self.tokenizer, self.config.prompt_format) if chats else None

    @property
    def layout(self) -> dict[str, Any]:
        """The options to record, so that whoever opens the run lays its prompts out as it was trained."""
        options: dict[str, Any] = {}
        if bool(self.prompt_format) != self.config.chats:
            options["data.prompt_format"] = self.prompt_format or "none"
        if any(EXTENDED in rows.arrays.facts["counts"] for rows in self._rows.get("train", ())):
            options["data.extend_template"] = True
        for rows in self._rows.get("train", ()):
            options |= rows.arrays.facts.get("layout", {})  # with which shards were prepared
        return options

    def train_batches(self, start_step: int, rows: Sequence[int], state: Any = None) -> TrainBatches:
        """These rows of the global batch of each step from `start_step` on. `state` is that of an earlier iterator."""
        draws, slots, numbers = self._laned(state, rows), self.slots("train"), np.asarray(rows, np.int64)

        def make(step: int) -> Batch:
            return self._collator.collate(draws.take(step * self.config.batch_size + numbers), slots)

        return TrainBatches(draws, make, start_step)

    def eval_batches(
        self, split: str, batch_size: int, rows: Sequence[int], numbers: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """These rows of batches that hold every target once, or only those of some `numbers` of `eval_rows`.

        The last batch is filled with rows of zero weight.
        """
        for undecoded in self._scored(split, batch_size, rows, numbers):
            yield self._collator.collate(undecoded, self.slots(split))

    def eval_rows(self, split: str) -> dict[str, range]:
        """The numbers of each source's rows, under a name that tells nothing of where it lies."""
        own = self._split(split)
        names = [Path(rows.source.path).name or rows.source.dataset for rows in own]
        names = [f"{name}-{n}" if len(set(names)) < len(names) else name for n, name in enumerate(names, 1)]
        return dict(zip(names, consecutive([len(rows.scored()) for rows in own]), strict=True))

    def parts(self, split: str) -> list[Split]:
        """What each source has of a split."""
        return [rows.split for rows in self._split(split)]

    def left_out(self, split: str) -> dict[str, int]:
        """The records of a split that its rows lack, whole or in part, counted by cause."""
        counts = sum((Counter(rows.arrays.facts["counts"]) for rows in self._split(split)), Counter[str]())
        return {cause: counts[cause] for cause in (SKIPPED, TRUNCATED, REDUCED, TOO_LONG) if counts[cause]}

    def digest(self, split: str) -> str:
        """Stands for a split's tokens and targets, wherever the files lie."""
        return hash_of([rows.arrays.digest for rows in self._split(split)])

    def records(self, split: str) -> list[list[tuple[Record, MediaRoot]]]:
        """Each source's chats or tasks, with the folder from which their paths start."""
        answered = [rows for rows in self._rows.get(split, ()) if rows.split.kind not in WINDOWED]
        answered = [rows for rows in answered if not rows.split.stored]
        return [[(record, rows.source.root) for record in rows.tokens.records()] for rows in answered]

    def target_count(self, split: str, numbers: Sequence[int]) -> int:
        """The targets in these rows, before any are lost to a medium that cannot be decoded."""
        return sum(map(len, self._targets(split, numbers)))

    def reports(self) -> Iterator[Report]:
        """What was read, skipped and cut, for each split of each source."""
        for split in self._wanted:
            for rows in self._rows[split]:
                report = rows.report(split)
                if split == "train" and rows.packed:
                    report = report._replace(rows=len(rows.packs), real_share=rows.packs.real_share)
                if split == "train" and self._rows[split][1:]:
                    report = report._replace(mixture_share=self._share(rows))
                yield report

    def describe(self) -> list[str]:
        lines = [line for report in self.reports() for line in report.lines()]
        for kind, count in self.slots("train").items() if "train" in self._wanted else ():
            lines.append(f"{kind}: {count} slot(s) in each training row")
        return [f"tokenizer: {self.tokenizer.vocab_size:,} {self.tokenizer.unit} tokens", *lines]

    def _slots(self, split: str) -> dict[str, int]:
        """The slots of each kind in a split's rows: those that the fullest needs, or in a stream those asked for."""
        chats = [rows for rows in self._rows.get(split, ()) if rows.tokens.has_media]
        most = np.max([np.zeros(len(KINDS), int), *(rows.packs.most_slots for rows in chats)], 0).tolist()
        asked = self._layout.most_slots if any(rows.split.stream for rows in chats) else {}
        return {kind: count for kind, count in zip(KINDS, most, strict=True) if count} | dict(asked)

    def _target_bytes(self, split: str) -> int | None:
        """The UTF-8 bytes of the text that a split's targets stand for."""
        return sum(int(self.tokenizer.byte_lengths[ids].sum()) for ids in self._targets(split)) or None

    def _share(self, rows: SplitRows) -> float:
        return rows.source.weight / sum(other.source.weight for other in self._rows["train"])

    def _laned(self, state: Any, rows: Sequence[int]) -> Draws:
        """The draws of the lanes that these rows of a batch lie in."""
        size = self.config.batch_size
        lanes = math.gcd(self.config.stream_lanes or 1, size)  # `lmc connect` samples batches of another size
        if lanes == 1:
            return self._draws(state)
        width = size // lanes
        own = {row // width for row in rows}
        return Laned({lane: self._draws(state and state.get(str(lane)), lane, lanes) for lane in own}, width, size)

    def _draws(self, bookmark: Any, lane: int = 0, lanes: int = 1) -> Draws:
        trained, slots = self._rows["train"], self.slots("train")
        if len(trained) == 1:
            return trained[0].draws(slots, bookmark, lane, lanes)
        draws = [rows.draws(slots, bookmark and bookmark[number], lane, lanes) for number, rows in enumerate(trained)]
        if any(rows.in_blocks for rows in trained) and not any(rows.split.stream for rows in trained):
            return ColumnMixture(draws, [rows.source.weight for rows in trained], self.config.batch_size)
        return Mixture(draws, [rows.source.weight for rows in trained], lane * self.config.batch_size // lanes)

    def _split(self, split: str) -> Sequence[SplitRows]:
        if split not in self.splits:
            raise UserError(f"The data has no {split} split, only {' and '.join(self.splits)}")
        return self._rows[split]

    def _targets(self, split: str, numbers: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        size = max(1, 2**18 // self.config.eval_row_length)
        for batch, _ in self._scored(split, size, range(size), numbers):
            yield batch.targets[(batch.chosen() if self._pairs else batch).weights > 0]

    def _scored(self, split: str, size: int, rows: Sequence[int], numbers: Sequence[int] | None) -> Iterator[Undecoded]:
        scored = [own.scored() for own in self._split(split)]
        starts = np.cumsum([0, *map(len, scored)])
        numbers = range(starts[-1]) if numbers is None else numbers
        for first in range(0, len(numbers), size):
            chosen = np.asarray(numbers[first : first + size], np.int64)
            chosen = np.pad(chosen, (0, size - len(chosen)), constant_values=-1)[list(rows)]
            which = np.searchsorted(starts[1:], chosen, "right")
            yield gather(scored, which, chosen - starts[which])
