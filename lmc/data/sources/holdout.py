"""Holding a tenth of the training data out, where no split validates.

Records go by a hash of their content. So a sorted file is sampled evenly, copies of a record stay on one side, and
adding or reordering records moves none across. Running text has no records, and gives its last tenth.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any

import numpy as np

from lmc.data.cache import DiskCache
from lmc.data.files import between
from lmc.data.formats import SplitKind, detect, is_chat, is_rejected
from lmc.data.formats._media import MEDIA_NAMES, TURN_FIELDS, listed_media
from lmc.data.media.files import MediaFile
from lmc.data.records import Record, has
from lmc.data.sources.splits import Split

TENTH = 2**64 // 10
NO_CONTENT = 2**64 - 1  # the hash of a record that is bad or blank, which never validates
REPEATED = " (which only repeats records that train)"
CHAT_CONTENT = (*TURN_FIELDS, "conversation", "system", *MEDIA_NAMES)
# Fields that tell copies of a record apart, or that lmc adds.
NOT_CONTENT = re.compile(r"(.*_)?(id|idx|uid|uuid)|index|key|__.*|is_llava_training", re.IGNORECASE)


@dataclass(frozen=True)
class Holdout:
    by_hash: bool
    text_field: str | None  # that of a document; None where a field map makes other fields count
    whole_file: bool  # whether a lone split is all to be scored instead
    kind_of: Callable[[Iterable[Record]], SplitKind]  # for a stream, whose kind is not yet known

    def with_validation(
        self, splits: dict[str, Split], cache: DiskCache, *, at_space: bool = False
    ) -> dict[str, Split]:
        """These splits, and one that validates. With `at_space`, a text is cut at the end of a word."""
        if self.whole_file and len(splits) == 1:
            return {"valid": next(iter(splits.values()))}
        if "train" not in splits or "valid" in splits:
            return splits
        split = splits["train"]
        if not self.by_hash or split.kind == "text":
            return splits | _by_place(split, cache, at_space)
        if by_content := self._by_content(split, cache):
            return splits | by_content
        train, valid = _by_place(split, cache, at_space).values()
        return splits | {"train": train, "valid": replace(valid, name=f"{valid.name}{REPEATED}")}

    def content_hash(self, record: Record, kind: SplitKind) -> int:
        """The same for copies of a record, in any file format and under any ids."""
        content = self._content(record.value, kind) if isinstance(record.value, dict) else None
        digests = sorted(hashlib.sha256(value).digest() for value in _values(content) if value.strip())
        if not digests:
            return NO_CONTENT
        return int.from_bytes(hashlib.sha256(b"".join(digests)).digest()[:8], "little")

    def _content(self, fields: dict[str, Any], kind: SplitKind) -> Any:
        if kind == "documents" and self.text_field and not listed_media(fields):
            names = [name for name in (self.text_field, *fields) if name.lower() == self.text_field.lower()]
            return next((fields[name] for name in names if name in fields), None)
        if has(fields, "label", "kto_tag") and is_rejected(fields, detect(fields)):
            return None
        if is_chat(fields):
            return [fields.get(name) for name in CHAT_CONTENT]
        return fields

    def _by_content(self, split: Split, cache: DiskCache) -> dict[str, Split] | None:
        key = ["content hashes", split.key, split.kind, self.text_field]
        each = (self.content_hash(record, split.kind) for record in split.read())
        hashes = cache.arrays(key, lambda _: [{"hashes": np.fromiter(each, np.uint64)}]).named["hashes"]
        held_out = choose(hashes)
        if not held_out.any():
            return None

        def piece(side: str, label: str, wanted: np.ndarray) -> Split:
            name, own_key = f"{label} of {split.name}", [key, side]
            return replace(split, name=name, key=own_key, read=lambda: compress(split.read(), wanted), held_out="hash")

        return {"train": piece("train", "nine tenths", ~held_out), "valid": piece("valid", "a tenth", held_out)}


def choose(hashes: np.ndarray) -> np.ndarray:
    """Which records validate: about a tenth, neither none nor all. Copies of a few records have no tenth to give."""
    usable = hashes[hashes != NO_CONTENT]
    distinct = np.unique(usable)
    if len(distinct) < 2 or (len(distinct) < 10 and len(usable) >= 2 * len(distinct)):
        return np.zeros(len(hashes), bool)
    return hashes < np.clip(np.uint64(TENTH), distinct[1], distinct[-1])


def _values(content: Any) -> Iterator[bytes]:
    """Everything in a record but its ids and its structure, which differs between file formats."""
    waiting = [content]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict) and "bytes" in value and "path" in value:  # Hugging Face's medium, which may move
            waiting.append(value["bytes"] or str(value["path"]).split(os.sep)[-2:])
        elif isinstance(value, dict):
            waiting += [inner for name, inner in value.items() if not NOT_CONTENT.fullmatch(str(name))]
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, MediaFile):
            yield f"{value.member} {value.size}".encode()
        elif isinstance(value, np.ndarray | bytes):
            yield value if isinstance(value, bytes) else value.tobytes()
        elif value is not None:
            yield str(value).encode(errors="replace")


def _by_place(split: Split, cache: DiskCache, at_space: bool) -> dict[str, Split]:
    """Nine tenths to train on and the last to validate, by characters or records, so that all tokenizers agree."""

    def measure() -> tuple[int, int]:
        size = sum(len(item) if split.kind == "text" else 1 for item in split.read())
        cut = size * 9 // 10
        for chunk in between(split.read(), cut, size) if at_space else ():
            if space := re.search(r"\s", chunk):
                return cut + space.end(), size
            cut += len(chunk)
        return cut, size

    def piece(label: str, start: int, stop: int) -> Split:
        take: Any = between if split.kind == "text" else islice
        name, key = f"the {label} of {split.name}", [split.key, start, stop]
        return replace(split, name=name, key=key, read=lambda: take(split.read(), start, stop), held_out="tail")

    cut, size = cache.value(["tenths", split.key, at_space], measure)
    return {"train": piece("first nine tenths", 0, cut), "valid": piece("last tenth", cut, size)}
