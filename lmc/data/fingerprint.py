"""What a run's data fingerprint is made of. This is a frozen format: it names default folders and gates resuming.

It covers the tokenizer's files, each source's share of the mixture, and the bytes of each source's training arrays:

| Array | Type | Holds | In |
|---|---|---|---|
| `tokens` | uint16, or uint32 above 65,536 ids | the ids, with 0 where a medium stands | all data |
| `ends` | int64 | the offset at which each record stops | records |
| `trained` | bool | whether each token is a target | records other than documents |
| `slots` | int32 | each record's slots of image, video and audio | chats, if the model reads media |
| `media`, `media_sizes` | uint8, int64 | `pack_media` of each record, and its size | the same |

Where an objective takes pairs, each is two records: the chosen side, and then the rejected one.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lmc.data.media.files import MediaFile, MediaRoot, PlacedMedium, Segment


def hash_of(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def data_fingerprint(tokenizer: str, sources: Iterable[tuple[str, Any, float]]) -> str:
    """Each source gives the digest of its arrays, its key if it is a stream or else None, and its share."""
    return hash_of([tokenizer, list(sources)])


def pack_media(media: Sequence[PlacedMedium], prefix: str) -> np.ndarray:
    """The length of some JSON, the JSON, and any bytes that the record holds itself.

    The record's place is stored without the `prefix` that all of its source's have, so that the data can move.
    """
    if not media:
        return np.empty(0, np.uint8)
    contents = list[bytes]()

    def packed(file: MediaFile) -> list[Any]:
        if file.content is not None:
            contents.append(file.content)
            file = MediaFile(offset=sum(map(len, contents[:-1])), size=len(file.content), segment=file.segment)
        # A whole file has the first five fields alone.
        return [*file[:6], list(map(packed, file.frames))] if file.segment or file.frames else list(file[:5])

    listed = [[medium.kind, packed(medium.file), medium.shape, medium.starts] for medium in media]
    line = json.dumps([media[0].where.removeprefix(prefix).lstrip("/"), listed]).encode()
    return np.frombuffer(b"".join([len(line).to_bytes(4, "little"), line, *contents]), np.uint8)


def unpack_media(packed: np.ndarray, prefix: str, root: MediaRoot) -> list[PlacedMedium]:
    if not len(packed):
        return []
    end = 4 + int.from_bytes(packed[:4].tobytes(), "little")
    where, listed = json.loads(packed[4:end].tobytes())
    where = prefix + where if where[0] in ", " else os.path.join(prefix, where)

    def unpacked(fields: list[Any]) -> MediaFile:
        file = MediaFile(*fields)
        if file.frames:
            return MediaFile(frames=tuple(map(unpacked, file.frames)))
        if file.segment:
            offset, duration, channels = file.segment
            file = file._replace(segment=Segment(offset, duration, tuple(channels)), frames=())
        return file if file.path else file._replace(content=packed[end + file.offset :][: file.size].data)

    return [PlacedMedium(kind, unpacked(file), tuple(shape), at, root, where) for kind, file, shape, at in listed]
