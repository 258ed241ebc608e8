"""A run's data: its tokenizer, the rows of every training step, and the rows that score each split."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.data.cache import Cache, Entry, hash_of, in_memory
from lmc.data.corpora import RULES
from lmc.data.encoding import SKIPPED, TOO_LONG, TRUNCATED, check_skipped, encoder, settings_of
from lmc.data.files import SPLIT_NAMES
from lmc.data.order import Chain, Draws, Epochs, Mixture, Rows
from lmc.data.packing import Packs, planner
from lmc.data.parts import Part
from lmc.data.prefetch import TrainBatches
from lmc.data.records import Record
from lmc.data.report import Report
from lmc.data.sources import Source, choose_tokenizer, open_source
from lmc.data.streams import Stream
from lmc.data.tokenizers import Tokenizer
from lmc.data.windows import Lanes, Shuffled, Sliding, Text
from lmc.errors import UserError

log = logging.getLogger(__name__)

WINDOWED = ("text", "documents")


def open_data(
    config: DataConfig,
    seed: int,
    tokenizer: Tokenizer | None = None,
    splits: Sequence[str] | None = None,
    whole_file: bool = False,
) -> "Data":
    """Find, tokenise and check the data, so that every fault in it is raised here.

    A given `tokenizer`, from a base model or a saved run, is used in place of a new one. Only `splits` must exist and
    are read; by default they are `train` and any others. With `whole_file`, a lone file is all `valid`.
    """
    cache = Cache(config.cache_dir)
    sources = [open_source(*source, config, cache, whole_file) for source in config.sources]
    present = [split for split in SPLIT_NAMES if any(split in source.parts for source in sources)]
    wanted = list(splits or (present if whole_file else dict.fromkeys(["train", *present])))
    for split in wanted:
        lacking = [source for source in sources if split not in source.parts]
        if split not in present or (split == "train" and lacking):
            raise UserError(f"{lacking[0].path} has no {split} split, only {' and '.join(lacking[0].parts)}")
    _check_options(config, sources, "train" in wanted)
    return Data(config, seed, choose_tokenizer(config, sources, tokenizer, cache), sources, cache, present, wanted)


def _check_options(config: DataConfig, sources: Sequence[Source], training: bool) -> None:
    """Refuse options that would change nothing. Evaluation passes over those that a run's own data needed."""
    kinds = {part.kind for source in sources for part in source.parts.values()}
    hf = any(source.dataset == "hf" for source in sources)
    needs = {"eval_stride": (bool(kinds & set(WINDOWED)), "text or documents")}
    if training:
        windows = kinds <= ({"text"} if config.packing_buffer else set(WINDOWED))
        needs |= {
            "mixture": (not config.path, "an empty data.path"),
            "subset": (hf, "data.dataset hf"),
            "streaming": (hf, "data.dataset hf"),
            "stream_buffer": (config.streaming, "data.streaming"),
            "text_field": ("documents" in kinds, "documents, such as JSON Lines"),
            "skip_bad": (kinds != {"text"}, "records, such as JSON Lines"),
            "prompt_format": ("chat" in kinds, "chats"),
            "task_templates": ("tasks" in kinds, "data.dataset tasks"),
            "packing_buffer": (kinds != {"text"}, "records; plain text fills every row as it is"),
            "context": (windows, "windows of text or of unpacked documents"),
        }
    for name, (met, need) in needs.items():
        if not met and getattr(config, name) != DataConfig.model_fields[name].default:
            raise UserError(f"data.{name} does not apply to this data: it needs {need}")
    if "tasks" in kinds and not config.task_templates:
        raise UserError("Task records need data.task_templates, given in a YAML file")


def _check_targets(report: Report) -> None:
    if report.tokens < 2:
        verb = "train on" if report.split == "train" else "score"
        counts = ", ".join(report.events()) or "it is empty, or too short"
        if report.places.keys() & {TRUNCATED, TOO_LONG}:
            counts += ". Longer rows (data.length, data.eval_length) may help"
        raise UserError(f"There is no target to {verb} in {report.source}: {counts}")


class Data:
    """See `open_data`. The rows of step n depend only on the data, the seed and n."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        tokenizer: Tokenizer,
        sources: Sequence[Source],
        cache: Cache,
        splits: Sequence[str],
        wanted: Sequence[str],
    ) -> None:
        self.config, self.seed, self.tokenizer, self.splits = config, seed, tokenizer, tuple(splits)
        self._sources, self._cache, self._wanted = sources, cache, wanted
        self._entries: dict[tuple[int, str], Entry] = {}
        self._scored: dict[str, Rows] = {}
        self._bytes: dict[str, int] = {}
        # Every part is read before any is found too short, since a fault in a record may be the cause.
        read = [(split, source, self._entry(source, split)) for split in wanted for source in self._having(split)]
        for split, source, entry in read:
            _check_targets(Report.of(split, source.parts[split].name, entry))
        for split in wanted:
            self._draws() if split == "train" else self._eval_rows(split)

    @cached_property
    def fingerprint(self) -> str:
        """Stands for the training tokens, their weights and the tokenizer, wherever the files lie."""
        total = sum(source.weight for source in self._sources)
        parts = [(source, source.parts.get("train")) for source in self._sources]
        contents = [[self._entry(s, "train").digest, p.stream and p.key, s.weight / total] for s, p in parts if p]
        return hash_of([self.tokenizer.fingerprint, contents])

    @cached_property
    def steps_per_epoch(self) -> float | None:
        """Steps in which training draws as many rows as the data has. A stream's length is unknown."""
        rows = self._draws().per_epoch
        return rows and rows / self.config.batch_size

    def train_batches(self, start_step: int, rows: Sequence[int], state: Any = None) -> TrainBatches:
        """These rows of the global batch of each step from `start_step` on. `state` is that of an earlier iterator."""
        return TrainBatches(self._draws(), self.config.batch_size, start_step, rows, state)

    def eval_batches(self, split: str, batch_size: int, rows: Sequence[int]) -> Iterator[Batch]:
        """These rows of batches that hold every target once. The last batch is filled with rows of zero weight."""
        scored = self._eval_rows(split)
        for first in range(0, len(scored), batch_size):
            numbers = first + np.asarray(rows, np.int64)
            yield scored.take(np.where(numbers < len(scored), numbers, -1))

    def target_bytes(self, split: str) -> int | None:
        """The UTF-8 bytes of the text that a split's targets stand for."""
        if split not in self._bytes:
            lengths, size = self.tokenizer.byte_lengths, max(1, 2**18 // self.config.eval_row_length)
            batches = self.eval_batches(split, size, range(size))
            self._bytes[split] = sum(int(lengths[batch.targets[batch.weights > 0]].sum()) for batch in batches)
        return self._bytes[split] or None

    def reports(self) -> Iterator[Report]:
        """What was read, skipped and cut, for each split of each source."""
        for split in self._wanted:
            for source in self._having(split):
                entry, part = self._entry(source, split), source.parts[split]
                report = Report.of(split, part.name, entry)
                if split == "train" and self._whole_records(part):
                    rows = self._packs(entry, self.config.length, self._order_seed(source), self._cache)
                    report = report._replace(rows=len(rows), real_share=rows.sizes.sum() / (len(rows) * rows.width))
                if split == "train" and len(self._sources) > 1:
                    report = report._replace(mixture_share=source.weight / sum(s.weight for s in self._sources))
                yield report

    def describe(self) -> list[str]:
        lines = [line for report in self.reports() for line in report.lines()]
        return [f"tokenizer: {self.tokenizer.vocab_size:,} {self.tokenizer.unit} tokens", *lines]

    def _having(self, split: str) -> list[Source]:
        return [source for source in self._sources if split in source.parts]

    def _entry(self, source: Source, split: str) -> Entry:
        """A split's tokens."""
        index = next(index for index, other in enumerate(self._sources) if other is source)
        if (index, split) not in self._entries:
            part, config = source.parts[split], self.config
            length = config.length if split == "train" else config.eval_row_length
            key = ["tokens", part.key, self.tokenizer.fingerprint, settings_of(part, config, length)]
            build = encoder(part, self.tokenizer, config, length)
            entry = self._cache.entry(key, build)
            if entry.facts["places"] and entry.facts["name"] != part.name:  # They would name another copy of the file.
                entry = self._cache.entry([key, part.name], build)
            check_skipped(entry.facts, config.skip_bad)
            self._entries[index, split] = entry
        return self._entries[index, split]

    def _whole_records(self, part: Part) -> bool:
        """Whether training rows hold whole records, rather than windows."""
        return part.kind not in WINDOWED or (part.kind == "documents" and self.config.packing_buffer > 0)

    def _order_seed(self, source: Source) -> int | None:
        """The seed of a source's order, which differs between the sources of a mixture; None for file order."""
        ordered = source.dataset in RULES and source.dataset != "lm1b"
        shuffle = not ordered if self.config.shuffle is None else self.config.shuffle
        index = next(index for index, other in enumerate(self._sources) if other is source)
        return self.seed + (index << 32) if shuffle else None

    def _packs(self, entry: Entry, width: int, seed: int | None, cache: Cache | None) -> Packs:
        buffer = self.config.packing_buffer
        build = planner(entry.arrays["ends"], width, buffer, seed)
        key = ["rows", entry.digest, width, buffer, buffer and seed]
        return Packs(entry, cache.entry(key, build) if cache else in_memory(build), width)

    def _draws(self) -> Draws:
        draws = [self._source_draws(source) for source in self._sources]
        return Mixture(draws, [source.weight for source in self._sources]) if draws[1:] else draws[0]

    def _source_draws(self, source: Source) -> Draws:
        config, part, seed = self.config, source.parts["train"], self._order_seed(source)
        entry = self._entry(source, "train")
        if part.stream:
            return Stream(part.stream, config.stream_buffer, partial(self._buffer_rows, part, seed), seed)
        if self._whole_records(part):
            return Epochs(self._packs(entry, config.length, seed, self._cache), seed)
        text = Text(entry.arrays["tokens"], entry.arrays.get("ends"))
        needed = config.row_length + 1 if seed is not None else config.batch_size * (config.length + 1)
        if len(text.tokens) < needed:
            what, fix = ("a row", "") if seed is not None else ("a batch in file order", " or data.batch_size")
            raise UserError(
                f"Too little to train on in {part.name}: {len(text.tokens):,} tokens, where {what} needs {needed:,}. "
                f"Give more text, or lower data.length{fix}"
            )
        if seed is None:
            return Epochs(Lanes(text, config.length, config.context, config.batch_size), None)
        return Shuffled(text, config.length, config.context, seed)

    def _buffer_rows(self, part: Part, seed: int | None, records: list[Record]) -> Any:
        """The rows of one buffer of a stream."""
        config = self.config
        entry = in_memory(encoder(replace(part, read=partial(iter, records)), self.tokenizer, config, config.length))
        for skipped in entry.facts["places"].get(SKIPPED, ()):
            log.warning("Skipped %s", skipped)
        if not len(entry.arrays["ends"]):
            return ()
        if self._whole_records(part):
            return self._packs(entry, config.length, seed, None)
        text = Text(entry.arrays["tokens"], entry.arrays["ends"])
        return Sliding(text, config.row_length, config.length, config.length)

    def _eval_rows(self, split: str) -> Rows:
        if split not in self.splits:
            raise UserError(f"The data has no {split} split, only {' and '.join(self.splits)}")
        if split not in self._scored:
            config, width = self.config, self.config.eval_row_length
            first, stride = (width, config.eval_stride) if config.eval_stride else (width - config.context,) * 2
            rows: list[Rows] = []
            for source in self._having(split):
                entry = self._entry(source, split)
                if source.parts[split].kind in WINDOWED:
                    rows.append(Sliding(Text(entry.arrays["tokens"], entry.arrays.get("ends")), width, first, stride))
                else:
                    rows.append(self._packs(entry, width, None, self._cache))
            self._scored[split] = Chain(rows) if rows[1:] else rows[0]
        return self._scored[split]
