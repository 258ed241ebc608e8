"""One task: its records go through the encoder of `lmc train` into a shard for each split, and it leaves a receipt."""

import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmc import plugins
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import ArrayChunk, DiskCache
from lmc.data.encode import ExampleEncoder
from lmc.data.files import between
from lmc.data.formats._media import listed_media
from lmc.data.media.files import MediaRoot
from lmc.data.options import format_context, slot_layout
from lmc.data.preparing.pieces import read_piece, with_line_numbers
from lmc.data.preparing.plan import Sieve, Task, open_whole
from lmc.data.records import Record
from lmc.data.sources.splits import DataSource, Split
from lmc.data.token_cache import SplitTokens
from lmc.data.tokens.manifest import ARRAY_ENDINGS, JOB, stored_tokenizer
from lmc.data.tokens.storage import WORK, find, publish, staging, write
from lmc.errors import UserError

RECEIPTS = f"{WORK}/done"


class Orders(NamedTuple):
    """All that a worker is sent. The tokenizer lies in the folder `out`."""

    out: str
    note: str  # what the folder's file `JOB` says for as long as the folder is this job's
    options: Mapping[str, Any]  # of `data`
    plugins: Sequence[str]
    tokenizer: str  # its fingerprint
    threshold: int
    tasks: Sequence[Task]


@dataclass
class Worker:
    orders: Orders

    def __post_init__(self) -> None:
        for source in self.orders.plugins:
            plugins.load(source)
        plugins.load_installed()
        self.config, model = DataConfig().replace(self.orders.options), ModelConfig()
        self.tokenizer = stored_tokenizer(self.orders.out, self.orders.tokenizer)
        self.context = format_context(self.config, model, self.tokenizer, asking=False)
        self.encoder = ExampleEncoder(self.tokenizer, slot_layout(self.config, model))

    @cached_property
    def _splits(self) -> dict[str, Split]:
        return open_whole(self.config, DiskCache(self.config.cache_dir)).splits

    def run(self, number: int) -> None:
        task, out = self.orders.tasks[number], self.orders.out
        try:
            receipt = {split: self._shard(number, task, split, items) for split, items in self._items(task)}
        except UserError as error:
            raise UserError(with_line_numbers(str(error), task.pieces[0].file) if task.pieces else str(error)) from None
        write(out, f"{RECEIPTS}/{number}", json.dumps(receipt).encode())

    def _items(self, task: Task) -> Iterator[tuple[str, Iterable[Any]]]:
        """The text or the records of each split that has a part in the task. Each is used up before the next."""
        if task.kind == "text":
            yield task.split, between(self._splits[task.split].read(), task.start - len(task.before), task.stop)
        elif not task.read:
            yield task.split, islice(self._splits[task.split].read(), task.start, task.stop)
        else:
            records = (record for piece in task.pieces for record in read_piece(piece, task.read))
            if task.split == "train" and self.orders.threshold:
                yield from _sieved(records, Sieve.of(self.config, task.kind, self.orders.threshold))
            else:
                yield task.split, records

    def _shard(self, number: int, task: Task, split: str, items: Iterable[Any]) -> dict[str, Any]:
        config, scoring, name = self.config, split != "train", f"{split}/{number:06d}"
        items = map(_without_media, items) if task.kind == "chat" else items
        source = DataSource(config.dataset, config.path, 1.0, {}, MediaRoot(None), "")
        own = Split(config.path, None, lambda: iter(items), task.kind)
        length, facts = config.eval_row_length if scoring else config.length, dict[str, Any]()
        tokens = SplitTokens(source, own, self.context, self.encoder, config.fields, config.skip_bad, length, scoring)
        chunks = tokens.build(None, {}, facts)
        joining = len(self.tokenizer.start_before(task.before) + self.tokenizer.encode(task.before))
        with staging(self.orders.out) as staged:
            sizes, checksums, facts["trained"] = _store(_after(chunks, joining) if task.before else chunks, staged)
            if facts["overlong"] and config.fit_length:
                raise UserError(
                    f"{facts['first_overlong']} does not fit a row of {length:,} tokens, the longest that is chosen "
                    "for this model. Shorten or remove it, or choose the length of a row with --tgt_len N. A longer "
                    "record then loses its end."
                )
            # A cluster's tasks outlive the command, which may have been given again with other arguments.
            note = find(f"{self.orders.out}/{JOB}")
            if note is None or note.read().decode() != self.orders.note:
                raise UserError(f"Another lmc prepare has taken {self.orders.out} over")
            for array in checksums if sizes["tokens"] else ():
                publish(staged / array, f"{self.orders.out}/{name}{ARRAY_ENDINGS[array]}")
        facts["longest"] = min(facts["longest"], length)
        shard = {"name": name, "tokens": sizes["tokens"], "documents": sizes.get("ends", 0), "sha256": checksums}
        return {"facts": facts, "shard": shard if sizes["tokens"] else None}


def _without_media(record: Record) -> Record:
    if isinstance(record.value, dict) and listed_media(record.value):
        raise UserError(
            f"{record.where} has media, which shards of tokens cannot hold. Train on the records themselves"
        )
    return record


def _sieved(records: Iterable[Record], sieve: Sieve) -> Iterator[tuple[str, Iterable[Record]]]:
    """The source is read once. Records that validate wait in a nameless file."""
    with tempfile.TemporaryFile() as waiting:
        count = 0

        def training() -> Iterator[Record]:
            nonlocal count
            for record in records:
                if sieve.validates(record):
                    pickle.dump(record, waiting)
                    count += 1
                else:
                    yield record

        yield "train", training()
        waiting.seek(0)
        yield "valid", (pickle.load(waiting) for _ in range(count))


def _after(chunks: Iterator[ArrayChunk], count: int) -> Iterator[ArrayChunk]:
    """A text's tokens but for the first `count`."""
    for chunk in chunks:
        yield {"tokens": chunk["tokens"][count:]}
        count = max(0, count - len(chunk["tokens"]))


def _store(chunks: Iterator[ArrayChunk], folder: Path) -> tuple[dict[str, int], dict[str, str], int | None]:
    """Write each array to a file of its name. Gives their lengths and checksums, and the count of trained tokens."""
    sizes, hashes, files, trained = dict[str, int](), dict[str, Any](), dict[str, Any](), 0
    with ExitStack() as stack:
        for chunk in chunks:
            for name, array in chunk.items():
                if name not in files:
                    sizes[name], hashes[name] = 0, hashlib.sha256()
                    files[name] = stack.enter_context((folder / name).open("wb"))
                data = array.tobytes()
                files[name].write(data)
                hashes[name].update(data)
                sizes[name] += len(array)
            trained += int(np.count_nonzero(chunk.get("trained", 0)))
    return sizes, {name: own.hexdigest() for name, own in hashes.items()}, trained if "trained" in sizes else None
