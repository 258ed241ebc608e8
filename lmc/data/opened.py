"""A run's data once it is open: the rows of every training step, and the rows that score each split."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.data.encode import ExampleEncoder
from lmc.data.fingerprint import data_fingerprint, hash_of
from lmc.data.media.files import KINDS, MediaRoot
from lmc.data.options import check_prompt_format
from lmc.data.records import Record
from lmc.data.report import Report
from lmc.data.rows.collate import Collator
from lmc.data.rows.lanes import Laned
from lmc.data.rows.order import Draws, Mixture, Undecoded, gather
from lmc.data.rows.prefetch import TrainBatches
from lmc.data.rows.split_rows import SplitRows
from lmc.data.sampling import consecutive
from lmc.data.sources.splits import VALID_SET, WINDOWED, Split
from lmc.data.tally import REDUCED, SKIPPED, TOO_LONG, TRUNCATED
from lmc.data.templates import EXTENDED, template_name
from lmc.data.tokens.order import ColumnMixture
from lmc.errors import UserError


class Data:
    """Made by `loader.open_data`. The rows of step n depend only on the data, the seed and n."""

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
        if "train" in wanted:
            check_prompt_format(config.prompt_format, has_chats=bool(self.prompt_format))
        self.valid_sets = {split.removeprefix(VALID_SET): split for split in rows if split.startswith(VALID_SET)}
        mixed = self.eval_rows("valid") if self.valid_sets and "valid" in wanted and rows["valid"][1:] else {}
        if taken := sorted(self.valid_sets.keys() & mixed.keys()):
            raise UserError(
                f"data.valid: eval_loss/{taken[0]} is the loss of a source of the mixture. Choose another name"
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
    def shuffled(self) -> bool:
        """Whether the seed decides the order of any training rows."""
        return any(rows.seed is not None for rows in self._rows.get("train", ()))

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
