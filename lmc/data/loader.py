"""A run's data: its tokenizer, the rows of every training step, and the rows that score each split."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import Build, Cache, Entry, hash_of, in_memory
from lmc.data.corpora import RULES
from lmc.data.encoding import SKIPPED, TOO_LONG, TRUNCATED, check_skipped, encoder, settings_of
from lmc.data.media.rows import Decoded, MediaData, MediaPacks, most_slots, slot_needs
from lmc.data.media.samples import KINDS
from lmc.data.order import Chain, Draws, Epochs, Mixture, Rows
from lmc.data.packing import Packs, planner
from lmc.data.prefetch import TrainBatches
from lmc.data.records import Record
from lmc.data.report import Report
from lmc.data.sources import Source, open_sources
from lmc.data.splits import SPLIT_NAMES, Part
from lmc.data.streams import Stream
from lmc.data.tokenizer_choice import choose_tokenizer
from lmc.data.tokenizers import Tokenizer
from lmc.data.windows import Lanes, Shuffled, Sliding, Text
from lmc.errors import UserError

log = logging.getLogger(__name__)

WINDOWED = ("text", "documents")
MEDIA_OPTIONS = (
    "field_map",
    "caption_prompts",
    "question_system",
    "max_pixels",
    "max_seconds",
    "max_frames",
    "workers",
)


def open_data(
    config: DataConfig,
    seed: int,
    tokenizer: Tokenizer | None = None,
    splits: Sequence[str] | None = None,
    whole_file: bool = False,
    model: ModelConfig | None = None,
) -> "Data":
    """Find, tokenise and check the data, so that every fault in it is raised here.

    A given `tokenizer`, from a base model or a saved run, is used in place of a new one. Only `splits` must exist and
    are read; by default they are `train` and any others. With `whole_file`, a lone file is all `valid`.
    Records may have the kinds of media that `model` reads.
    """
    cache = Cache(config.cache_dir)
    model = model if model and model.slot_tokens else None
    sources = open_sources(config, model, cache, whole_file)
    present = [split for split in SPLIT_NAMES if any(split in source.parts for source in sources)]
    wanted = list(splits or (present if whole_file else dict.fromkeys(["train", *present])))
    for split in wanted:
        lacking = [source for source in sources if split not in source.parts]
        if split not in present or (split == "train" and lacking):
            fix = ". In a folder, name the training files train.*" * (split == "train")
            raise UserError(f"{lacking[0].path} has no {split} split, only {' and '.join(lacking[0].parts)}{fix}")
    _check_options(config, sources, "train" in wanted, model)
    tokenizer = choose_tokenizer(config, sources, tokenizer, cache)
    return Data(config, seed, tokenizer, sources, cache, present, wanted, model)


def _check_options(config: DataConfig, sources: Sequence[Source], training: bool, model: ModelConfig | None) -> None:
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
            "media_root": (
                bool(model) and not all(s.dataset in ("webdataset", "mock") for s in sources),
                "media files",
            ),
        }
        needs |= dict.fromkeys(MEDIA_OPTIONS, (bool(model) and "chat" in kinds, "a model and records with media"))
        needs |= {f"{k}_slots": (bool(model and k in model.slot_tokens), f"a model that reads {k}") for k in KINDS}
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
        model: ModelConfig | None = None,
    ) -> None:
        self.media = MediaData(model, config, tokenizer) if model else None
        self._slots: dict[str, dict[str, int]] = {}
        self.config, self.seed, self.tokenizer, self.splits = config, seed, tokenizer, tuple(splits)
        self._sources, self._cache, self._wanted = sources, cache, wanted
        self._entries: dict[tuple[int, str], Entry] = {}
        self._scored: dict[str, Rows] = {}
        self._bytes: dict[str, int] = {}
        self._warn_once = lru_cache(maxsize=1024)(log.warning)  # A short stream meets a bad record on every pass.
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
        draws = Decoded(self._draws(), self.media.filler, self.slots("train")) if self.media else self._draws()
        return TrainBatches(draws, self.config.batch_size, start_step, rows, state)

    def eval_batches(self, split: str, batch_size: int, rows: Sequence[int]) -> Iterator[Batch]:
        """These rows of batches that hold every target once. The last batch is filled with rows of zero weight."""
        for batch in self._undecoded_batches(split, batch_size, rows):
            yield self.media.filler.fill(batch, self.slots(split)) if self.media else batch

    def slots(self, split: str) -> dict[str, int]:
        """The slots of each kind in a split's rows: those that the fullest needs, or in a stream those asked for."""
        if split not in self._slots and self.media:
            sources = [source for source in self._having(split) if source.parts[split].kind == "chat"]
            self._slots[split] = most_slots([self._split_packs(source, split) for source in sources])
            if any(source.parts[split].stream for source in sources):
                self._slots[split] |= self.media.limits
        return self._slots.get(split, {})

    def records(self, split: str) -> Iterator[tuple[Source, Record]]:
        """A split's chats and tasks, as they are stored."""
        sources = [source for source in self._having(split) if source.parts[split].kind not in WINDOWED]
        return ((source, record) for source in sources for record in source.parts[split].read())

    def _undecoded_batches(self, split: str, batch_size: int, rows: Sequence[int]) -> Iterator[Batch]:
        scored = self._eval_rows(split)
        for first in range(0, len(scored), batch_size):
            numbers = first + np.asarray(rows, np.int64)
            yield scored.take(np.where(numbers < len(scored), numbers, -1))

    def target_bytes(self, split: str) -> int | None:
        """The UTF-8 bytes of the text that a split's targets stand for."""
        if split not in self._bytes:
            lengths, size = self.tokenizer.byte_lengths, max(1, 2**18 // self.config.eval_row_length)
            batches = self._undecoded_batches(split, size, range(size))
            self._bytes[split] = sum(int(lengths[batch.targets[batch.weights > 0]].sum()) for batch in batches)
        return self._bytes[split] or None

    def reports(self) -> Iterator[Report]:
        """What was read, skipped and cut, for each split of each source."""
        for split in self._wanted:
            for source in self._having(split):
                entry, part = self._entry(source, split), source.parts[split]
                report = Report.of(split, part.name, entry)
                if split == "train" and self._whole_records(part):
                    rows = self._split_packs(source, split)
                    report = report._replace(rows=len(rows), real_share=rows.sizes.sum() / (len(rows) * rows.width))
                if split == "train" and len(self._sources) > 1:
                    report = report._replace(mixture_share=source.weight / sum(s.weight for s in self._sources))
                yield report

    def describe(self) -> list[str]:
        lines = [line for report in self.reports() for line in report.lines()]
        for kind, count in self.slots("train").items() if "train" in self._wanted else ():
            lines.append(f"{kind}: {count} slot(s) in each training row")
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
            key += [self.media.key(source, part, self._cache)] if self.media and part.kind == "chat" else []
            build = self._encoder(source, part, length, self._limits)
            entry = self._cache.entry(key, build)
            if entry.facts["places"] and entry.facts["name"] != part.name:  # They would name another copy of the file.
                entry = self._cache.entry([key, part.name], build)
            check_skipped(entry.facts, config.skip_bad)
            self._entries[index, split] = entry
        return self._entries[index, split]

    @property
    def _limits(self) -> dict[str, int]:
        return self.media.limits if self.media else {}

    def _encoder(self, source: Source, part: Part, length: int, slots: Mapping[str, int]) -> Build:
        own = partial(self.media.renderer, source, length, slots) if self.media and part.kind == "chat" else None
        return encoder(part, self.tokenizer, self.config, length, own)

    def _whole_records(self, part: Part) -> bool:
        """Whether training rows hold whole records, rather than windows."""
        return part.kind not in WINDOWED or (part.kind == "documents" and self.config.packing_buffer > 0)

    def _order_seed(self, source: Source) -> int | None:
        """The seed of a source's order, which differs between the sources of a mixture; None for file order."""
        ordered = source.dataset in RULES and source.dataset != "lm1b"
        shuffle = not ordered if self.config.shuffle is None else self.config.shuffle
        index = next(index for index, other in enumerate(self._sources) if other is source)
        return self.seed + (index << 32) if shuffle else None

    def _split_packs(self, source: Source, split: str) -> Packs:
        return self._packs(source, split, self._entry(source, split), self._limits, self._cache)

    def _packs(self, source: Source, split: str, entry: Entry, slots: Mapping[str, int], cache: Cache | None) -> Packs:
        config, buffer = self.config, self.config.packing_buffer
        width, seed = (config.length, self._order_seed(source)) if split == "train" else (config.eval_row_length, None)
        build = planner(entry.arrays["ends"], width, buffer, seed, slot_needs(entry, slots), list(slots.values()))
        key = ["rows", entry.digest, width, buffer, buffer and seed, slots]
        plan = cache.entry(key, build) if cache else in_memory(build)
        return MediaPacks(entry, plan, width, source, config) if "media" in entry.arrays else Packs(entry, plan, width)

    def _draws(self) -> Draws:
        draws = [self._source_draws(source) for source in self._sources]
        return Mixture(draws, [source.weight for source in self._sources]) if draws[1:] else draws[0]

    def _source_draws(self, source: Source) -> Draws:
        config, part, seed = self.config, source.parts["train"], self._order_seed(source)
        entry = self._entry(source, "train")
        if part.stream:
            return Stream(part.stream, config.stream_buffer, partial(self._buffer_rows, source), seed)
        if self._whole_records(part):
            return Epochs(self._split_packs(source, "train"), seed)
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

    def _buffer_rows(self, source: Source, records: list[Record]) -> Any:
        """The rows of one buffer of a stream."""
        config, part = self.config, replace(source.parts["train"], read=partial(iter, records))
        slots = dict.fromkeys(KINDS, 0) | self.slots("train") if self.media else {}
        entry = in_memory(self._encoder(source, part, config.length, slots))
        for skipped in entry.facts["places"].get(SKIPPED, ()):
            self._warn_once("Skipped %s", skipped)
        if not len(entry.arrays["ends"]):
            return ()
        if self._whole_records(part):
            return self._packs(source, "train", entry, slots, None)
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
                    rows.append(self._split_packs(source, split))
            self._scored[split] = Chain(rows) if rows[1:] else rows[0]
        return self._scored[split]
