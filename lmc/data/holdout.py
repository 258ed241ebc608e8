"""Holding a tenth of the training data out, where no split validates.

Records go by a hash of their content. So a sorted file is sampled evenly, copies of a record stay on one side, and
adding or reordering records moves none across. Running text has no records, and gives its last tenth.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any

import numpy as np

from lmc.data.cache import Cache
from lmc.data.chat import TURN_FIELDS, is_chat
from lmc.data.files import between
from lmc.data.media.opening import MediaFile
from lmc.data.media.samples import FIELDS, listed_media
from lmc.data.records import Record
from lmc.data.splits import Kind, Part

TENTH = 2**64 // 10
NO_CONTENT = 2**64 - 1  # the hash of a record that is bad or blank, which never validates
REPEATED = " (which only repeats records that train)"
CHAT_FIELDS = (*TURN_FIELDS, "system", *(name for names in FIELDS.values() for name in names))
# Fields that tell copies of a record apart, or that lmc adds.
NOT_CONTENT = re.compile(r"(.*_)?(id|idx|uid|uuid)|index|key|__.*|is_llava_training", re.IGNORECASE)


@dataclass(frozen=True)
class Holdout:
    by_hash: bool
    text_field: str | None  # that of a document; None where a field map makes other fields count
    whole_file: bool  # whether a lone split is all to be scored instead

    def with_validation(self, parts: dict[str, Part], cache: Cache, *, at_space: bool = False) -> dict[str, Part]:
        """These splits, and one that validates. With `at_space`, a text is cut at the end of a word."""
        if self.whole_file and len(parts) == 1:
            return {"valid": next(iter(parts.values()))}
        if "train" not in parts or "valid" in parts:
            return parts
        part = parts["train"]
        if not self.by_hash or part.kind == "text":
            return parts | _by_place(part, cache, at_space)
        if by_content := self._by_content(part, cache):
            return parts | by_content
        train, valid = _by_place(part, cache, at_space).values()
        return parts | {"train": train, "valid": replace(valid, name=f"{valid.name}{REPEATED}")}

    def content_hash(self, record: Record, kind: Kind) -> int:
        """The same for copies of a record, in any file format and under any ids."""
        content = self._content(record.value, kind) if isinstance(record.value, dict) else None
        digests = sorted(hashlib.sha256(value).digest() for value in _values(content) if value.strip())
        if not digests:
            return NO_CONTENT
        return int.from_bytes(hashlib.sha256(b"".join(digests)).digest()[:8], "little")

    def _content(self, fields: dict[str, Any], kind: Kind) -> Any:
        if kind == "documents" and self.text_field and not listed_media(fields):
            names = [name for name in (self.text_field, *fields) if name.lower() == self.text_field.lower()]
            return next((fields[name] for name in names if name in fields), None)
        if is_chat(fields):
            return [fields.get(name) for name in CHAT_FIELDS]
        return fields

    def _by_content(self, part: Part, cache: Cache) -> dict[str, Part] | None:
        def build(facts: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
            hashes = (self.content_hash(record, part.kind) for record in part.read())
            while len(some := np.fromiter(islice(hashes, 2**16), np.uint64)):
                yield {"hashes": some}

        key = ["content hashes", part.key, part.kind, self.text_field]
        hashes = cache.entry(key, build).arrays.get("hashes", np.empty(0, np.uint64))
        held_out = choose(hashes)
        if not held_out.any():
            return None

        def piece(split: str, label: str, wanted: np.ndarray) -> Part:
            name = f"{label} of {part.name}"
            return replace(
                part, name=name, key=[key, split], read=lambda: compress(part.read(), wanted), held_out="hash"
            )

        return {"train": piece("train", "nine tenths", ~held_out), "valid": piece("valid", "a tenth", held_out)}


def choose(hashes: np.ndarray) -> np.ndarray:
    """Which records validate: about a tenth, neither none nor all. Copies of a few records have no tenth to give."""
    sound = hashes[hashes != NO_CONTENT]
    distinct = np.unique(sound)
    if len(distinct) < 2 or (len(distinct) < 10 and len(sound) >= 2 * len(distinct)):
        return np.zeros(len(hashes), bool)
    return hashes < np.clip(np.uint64(TENTH), distinct[1], distinct[-1])


def _values(value: Any) -> Iterator[bytes]:
    """Everything in a record but its ids and its structure, which differs between file formats."""
    if isinstance(value, dict):
        if "bytes" in value and "path" in value:  # Hugging Face's medium, whose path changes when the data moves
            value = {"medium": value["bytes"] or str(value["path"]).split(os.sep)[-2:]}
        for name, inner in value.items():
            if not NOT_CONTENT.fullmatch(str(name)):
                yield from _values(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _values(inner)
    elif isinstance(value, MediaFile):
        yield f"{value.member} {value.size}".encode()
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, bytes):
        yield value
    elif value is not None:
        yield str(value).encode(errors="replace")


def _by_place(part: Part, cache: Cache, at_space: bool) -> dict[str, Part]:
    """Nine tenths to train on and the last to validate, by characters or records, so that all tokenizers agree."""

    def measure() -> tuple[int, int]:
        size = sum(len(item) if part.kind == "text" else 1 for item in part.read())
        cut = size * 9 // 10
        for chunk in between(part.read(), cut, size) if at_space else ():
            if space := re.search(r"\s", chunk):
                return cut + space.end(), size
            cut += len(chunk)
        return cut, size

    def piece(label: str, start: int, stop: int) -> Part:
        take: Any = between if part.kind == "text" else islice
        name, key = f"the {label} of {part.name}", [part.key, start, stop]
        return replace(part, name=name, key=key, read=lambda: take(part.read(), start, stop), held_out="tail")

    cut, size = cache.value(["tenths", part.key, at_space], measure)
    return {"train": piece("first nine tenths", 0, cut), "valid": piece("last tenth", cut, size)}
