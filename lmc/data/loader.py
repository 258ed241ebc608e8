"""A run's data: its tokenizer, the rows of every training step, and the rows that score each split."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import Cache, hash_of
from lmc.data.chat import format_name
from lmc.data.encoding import OMISSIONS
from lmc.data.fitting import LONGEST, fitted_length
from lmc.data.media.rows import Decoded, MediaData, most_slots
from lmc.data.media.samples import KINDS
from lmc.data.order import Chain, Draws, Mixture, Rows
from lmc.data.prefetch import TrainBatches
from lmc.data.records import Record
from lmc.data.report import Report
from lmc.data.sampling import consecutive
from lmc.data.sources import Source, open_sources
from lmc.data.split_rows import SplitRows
from lmc.data.splits import SPLIT_NAMES, WINDOWED, Part
from lmc.data.tokenizer_choice import choose_tokenizer
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError

MEDIA_OPTIONS = ("field_map", "caption_prompts", "question_system", "max_pixels", "max_seconds", "workers")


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
    Records may have the kinds of media that `model` reads. The result's `config` has the rows' fitted length.
    """
    cache = Cache(config.cache_dir)
    positions = model.max_positions if model else None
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
    media = MediaData(model, config, tokenizer) if model else None

    def rows_of(split: str, config: DataConfig) -> list[SplitRows]:
        return [
            SplitRows(source, split, config, seed + (index << 32), tokenizer, cache, media)
            for index, source in enumerate(sources)
            if split in source.parts
        ]

    measured: dict[int, SplitRows] = {}
    if "train" in wanted and config.fits_length:
        widest = config.replace({"length": max(config.length, min(positions or LONGEST, LONGEST))})
        measured = {n: rows for n, rows in enumerate(rows_of("train", widest)) if rows.part.kind not in WINDOWED}
    if measured:
        config = config.replace({"length": fitted_length(list(measured.values()), config.length)})
    rows = {split: rows_of(split, config) for split in present}
    for number, wide in measured.items():  # The tokens are the same at the fitted length.
        rows["train"][number].entry = wide.entry
    return Data(config, tokenizer, rows, wanted, media)


def _check_options(config: DataConfig, sources: Sequence[Source], training: bool, model: ModelConfig | None) -> None:
    """Refuse options that would change nothing. Evaluation passes over those that a run's own data needed."""
    kinds = {part.kind for source in sources for part in source.parts.values()}
    data_sets = {source.dataset for source in sources if not os.path.isfile(os.path.expanduser(source.path))}
    needs = {"eval_stride": (bool(kinds & set(WINDOWED)), "text or documents")}
    if training:
        windows = kinds <= ({"text"} if config.packing_buffer else set(WINDOWED))
        needs |= {
            "mixture": (not config.path, "an empty data.path"),
            "subset": ("hf" in data_sets, "data.dataset hf, and a hub name or a folder"),
            "splits": (bool(data_sets & {"hf", "tfds"}), "data.dataset hf or tfds, and a name or a folder"),
            "streaming": (any(source.dataset == "hf" for source in sources), "data.dataset hf"),
            "stream_buffer": (config.streaming, "data.streaming"),
            "text_field": ("documents" in kinds, "documents, such as JSON Lines"),
            "skip_bad": (kinds != {"text"}, "records, such as JSON Lines"),
            "prompt_format": ("chat" in kinds, "chats"),
            "task_templates": ("tasks" in kinds, "data.dataset tasks"),
            "packing_buffer": (kinds != {"text"}, "records; plain text fills every row as it is"),
            "context": (windows, "windows of text or of unpacked documents"),
            "media_root": (bool(model) and any(source.dataset != "mock" for source in sources), "media files"),
        }
        if config.holdout == "hash":
            records = any(part.held_out and part.kind != "text" for s in sources for part in s.parts.values())
            needs["holdout"] = (records, "records, such as JSON Lines, and no validation split")
        needs |= dict.fromkeys(MEDIA_OPTIONS, (bool(model) and "chat" in kinds, "a model and records with media"))
        needs |= {f"{k}_slots": (bool(model and k in model.slot_tokens), f"a model that reads {k}") for k in KINDS}
    for name, (met, need) in needs.items():
        if not met and getattr(config, name) != DataConfig.model_fields[name].default:
            raise UserError(f"data.{name} does not apply to this data: it needs {need}")
    if "tasks" in kinds and not config.task_templates:
        raise UserError("Task records need data.task_templates, given in a YAML file")


class Data:
    """See `open_data`. The rows of step n depend only on the data, the seed and n."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        splits: Mapping[str, Sequence[SplitRows]],
        wanted: Sequence[str],
        media: MediaData | None,
    ) -> None:
        self.config, self.tokenizer, self.splits, self.media = config, tokenizer, tuple(splits), media
        self._rows, self._wanted = splits, wanted
        self._slots: dict[str, dict[str, int]] = {}
        self._bytes: dict[str, int] = {}
        # Every part is read before any is found too short, since a fault in a record may be the cause.
        for report in [rows.counted() for split in wanted for rows in splits[split]]:
            report.check_targets()
        for split in wanted:
            self._draws() if split == "train" else self._scored(split)

    @cached_property
    def fingerprint(self) -> str:
        """Stands for the training tokens, their weights and the tokenizer, wherever the files lie."""
        trained = self._rows.get("train", ())
        contents = [[rows.entry.digest, rows.part.stream and rows.part.key, self._share(rows)] for rows in trained]
        return hash_of([self.tokenizer.fingerprint, contents])

    @cached_property
    def steps_per_epoch(self) -> float | None:
        """Steps in which training draws as many rows as the data has. A stream's length is unknown."""
        rows = self._draws().per_epoch
        return rows and rows / self.config.batch_size

    @property
    def prompt_format(self) -> str | None:
        """The layout of the chats that train, if any do."""
        chats = any(rows.part.kind == "chat" for rows in self._rows.get("train", ()))
        return format_name(self.tokenizer, self.config.prompt_format) if chats else None

    def train_batches(self, start_step: int, rows: Sequence[int], state: Any = None) -> TrainBatches:
        """These rows of the global batch of each step from `start_step` on. `state` is that of an earlier iterator."""
        draws = Decoded(self._draws(), self.media.filler, self.slots("train")) if self.media else self._draws()
        return TrainBatches(draws, self.config.batch_size, start_step, rows, state)

    def eval_batches(
        self, split: str, batch_size: int, rows: Sequence[int], numbers: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """These rows of batches that hold every target once, or only those of some `numbers` of `eval_rows`.

        The last batch is filled with rows of zero weight.
        """
        for batch in self._undecoded_batches(split, batch_size, rows, numbers):
            yield self.media.filler.fill(batch, self.slots(split)) if self.media else batch

    def eval_rows(self, split: str) -> dict[str, range]:
        """The numbers of each source's rows, under a name that tells nothing of where it lies."""
        own = self._split(split)
        names = [Path(rows.source.path).name or rows.source.dataset for rows in own]
        names = [f"{name}-{n}" if len(set(names)) < len(names) else name for n, name in enumerate(names, 1)]
        return dict(zip(names, consecutive([len(rows.scored()) for rows in own]), strict=True))

    def parts(self, split: str) -> list[Part]:
        """What each source has of a split."""
        return [rows.part for rows in self._split(split)]

    def left_out(self, split: str) -> dict[str, int]:
        """The records of a split that its rows lack, whole or in part, counted by cause."""
        counts = sum((Counter(rows.entry.facts["counts"]) for rows in self._split(split)), Counter[str]())
        return {cause: counts[cause] for cause in OMISSIONS if counts[cause]}

    def digest(self, split: str) -> str:
        """Stands for a split's tokens and targets, wherever the files lie."""
        return hash_of([rows.entry.digest for rows in self._split(split)])

    def slots(self, split: str) -> dict[str, int]:
        """The slots of each kind in a split's rows: those that the fullest needs, or in a stream those asked for."""
        if split not in self._slots and self.media:
            chats = [rows for rows in self._rows.get(split, ()) if rows.part.kind == "chat"]
            self._slots[split] = most_slots([rows.packs for rows in chats])
            if any(rows.part.stream for rows in chats):
                self._slots[split] |= self.media.limits
        return self._slots.get(split, {})

    def records(self, split: str) -> list[tuple[Source, Iterator[Record]]]:
        """A split's chats and tasks, as each source stores them."""
        return [(rows.source, rows.part.read()) for rows in self._rows.get(split, ()) if rows.part.kind not in WINDOWED]

    def target_count(self, split: str, numbers: Sequence[int]) -> int:
        """The targets in these rows, before any are lost to a medium that cannot be decoded."""
        return sum(map(len, self._targets(split, numbers)))

    def target_bytes(self, split: str) -> int | None:
        """The UTF-8 bytes of the text that a split's targets stand for."""
        if split not in self._bytes:
            self._bytes[split] = sum(int(self.tokenizer.byte_lengths[ids].sum()) for ids in self._targets(split))
        return self._bytes[split] or None

    def reports(self) -> Iterator[Report]:
        """What was read, skipped and cut, for each split of each source."""
        for split in self._wanted:
            for rows in self._rows[split]:
                report = rows.counted()
                if split == "train" and rows.whole_records:
                    report = report._replace(rows=len(rows.packs), real_share=rows.packs.real_share)
                if split == "train" and self._rows[split][1:]:
                    report = report._replace(mixture_share=self._share(rows))
                yield report

    def describe(self) -> list[str]:
        lines = [line for report in self.reports() for line in report.lines()]
        for kind, count in self.slots("train").items() if "train" in self._wanted else ():
            lines.append(f"{kind}: {count} slot(s) in each training row")
        return [f"tokenizer: {self.tokenizer.vocab_size:,} {self.tokenizer.unit} tokens", *lines]

    def _share(self, rows: SplitRows) -> float:
        return rows.source.weight / sum(other.source.weight for other in self._rows["train"])

    def _draws(self) -> Draws:
        trained = self._rows["train"]
        draws = [rows.draws(self.slots("train")) for rows in trained]
        return Mixture(draws, [rows.source.weight for rows in trained]) if draws[1:] else draws[0]

    def _split(self, split: str) -> Sequence[SplitRows]:
        if split not in self.splits:
            raise UserError(f"The data has no {split} split, only {' and '.join(self.splits)}")
        return self._rows[split]

    def _scored(self, split: str) -> Rows:
        scored = [rows.scored() for rows in self._split(split)]
        return Chain(scored) if scored[1:] else scored[0]

    def _targets(self, split: str, numbers: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        size = max(1, 2**18 // self.config.eval_row_length)
        for batch in self._undecoded_batches(split, size, range(size), numbers):
            yield batch.targets[batch.weights > 0]

    def _undecoded_batches(
        self, split: str, batch_size: int, rows: Sequence[int], numbers: Sequence[int] | None
    ) -> Iterator[Batch]:
        scored = self._scored(split)
        numbers = range(len(scored)) if numbers is None else numbers
        for first in range(0, len(numbers), batch_size):
            chosen = np.asarray(numbers[first : first + batch_size], np.int64)
            yield scored.take(np.pad(chosen, (0, batch_size - len(chosen)), constant_values=-1)[list(rows)])
