"""Other tools' files of tokens: Megatron's, llm.c's, nanoGPT's and datatrove's. docs/tokens.md has their layouts."""

import hashlib
import re
import struct
from dataclasses import dataclass

import numpy as np

from lmc.data.fingerprint import token_dtype
from lmc.data.tokens.shards import Index, Shard
from lmc.data.tokens.storage import SizedFile
from lmc.errors import UserError

COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.loss", ".ds.metadata")}  # in place of the file's ending
HEAD = 8192  # bytes of each file, which tell its format and enter the fingerprint
LLMC_HEADER, LLMC_TYPES = 1024, {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
MEGATRON_HEADER, MEGATRON_TYPES = struct.Struct("<9sQBQQ"), {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
OTHER_FORMATS = {b"\x93NUMPY": "a NumPy array", b"PK\x03\x04": "a zip archive", b"\x1f\x8b\x08": "compressed"}


@dataclass
class TokenFile:
    file: SizedFile
    companions: dict[str, SizedFile]

    @property
    def index(self) -> SizedFile | None:
        return self.companions.get(".idx") or self.companions.get(".ds.index")

    @property
    def mask(self) -> SizedFile | None:
        return self.companions.get(".ds.loss")


@dataclass(slots=True)
class MegatronIndex(Index):
    """It lists the sequences' lengths, then their offsets in bytes, then the first sequence of each document."""

    sequences: int
    width: int

    def _stored(self, start: int, stop: int) -> np.ndarray:
        offsets_at = MEGATRON_HEADER.size + 4 * self.sequences
        following = self.file.array("<i8", start + 1, stop + 1, offsets_at + 8 * self.sequences)
        low, high = int(following.min()), int(following.max())
        if low < 0 or high > self.sequences:
            raise self.damaged()
        offsets = self.file.array("<i8", low, min(high + 1, self.sequences), offsets_at)
        return np.append(offsets // self.width, self.tokens)[following - low]


def open_shard(found: TokenFile, named_type: str | None, vocabulary: int) -> tuple[Shard, str]:
    """The shard, checked against all that describes it, and a hash of its size and of how its files begin."""
    file, head = found.file, found.file.read(0, HEAD)
    index_head = found.index.read(0, HEAD) if found.index else b""
    for magic, name in OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{file.address} is {name}, and not bare token ids")
    if file.address.endswith(".ds"):
        shard = _datatrove(found, head, named_type, vocabulary)
    elif found.index:
        shard = _megatron(file, found.index, index_head)
    elif int.from_bytes(head[:4], "little") in (magic for magic, _ in LLMC_TYPES):
        shard = _llmc(file, head)
    elif not head:
        raise UserError(f"{file.address} is empty: copy or make it again, or remove it")
    else:
        shard = _bare(file, head, named_type, vocabulary)
    stored = np.dtype(shard.dtype)
    if named_type and stored.itemsize != np.dtype(named_type).itemsize:
        raise UserError(f"data.token_dtype is {named_type}, but {file.address} holds {stored.name}: leave it out")
    sizes = [own.size for own in shard.files]
    return shard, hashlib.sha256(f"{sizes} {stored.name}".encode() + head + index_head).hexdigest()


def _check_size(file: SizedFile, expected: int, authority: str) -> None:
    if file.size != expected:
        fault = "is cut short" if file.size < expected else "is too long"
        raise UserError(
            f"{file.address} {fault}: it has {file.size:,} bytes, where {authority} gives {expected:,}. "
            "Copy or make it again"
        )


def _bare(file: SizedFile, head: bytes, named_type: str | None, vocabulary: int) -> Shard:
    """Nothing states the width, so it is the least that holds the vocabulary, as the tools choose it."""
    dtype = np.dtype(named_type or token_dtype(vocabulary)).newbyteorder("<")
    width, ids = dtype.itemsize, np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if file.size % width:
        raise UserError(f"{file.address} is cut short, or its ids are not {width} bytes wide (data.token_dtype)")
    # Wider ids would read as valid ones, with a zero after each.
    if not named_type and len(ids) >= 16 and ids[::2].any() and not ids[1::2].any():
        raise UserError(
            f"{file.address} has the wrong width: read as {dtype.name}, every second id is 0. Give its type, as in "
            f"--data.token_dtype uint{16 * width}"
        )
    if not named_type and width == 4 and len(ids) and np.median(ids) >= vocabulary:
        raise UserError(
            f"{file.address} has the wrong width: read as uint32, most ids are beyond the vocabulary of "
            f"{vocabulary:,}. Name the tokenizer that made it, or give --data.token_dtype uint16"
        )
    return Shard(file, dtype.str, file.size // width)


def _llmc(file: SizedFile, head: bytes) -> Shard:
    magic, version, tokens = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    if (magic, version) not in LLMC_TYPES:
        raise UserError(f"{file.address} is of version {version} of llm.c's format {magic}, which is not known")
    dtype = LLMC_TYPES[magic, version]
    _check_size(file, LLMC_HEADER + tokens * np.dtype(dtype).itemsize, "its header")
    return Shard(file, dtype, tokens, LLMC_HEADER)


def _megatron(file: SizedFile, index: SizedFile, head: bytes) -> Shard:
    magic, version, code, sequences, bounds = MEGATRON_HEADER.unpack_from(head.ljust(MEGATRON_HEADER.size, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise UserError(f"{index.address} is not version 1 of Megatron's index, which starts with MMIDIDX")
    if code not in MEGATRON_TYPES:
        raise UserError(f"{index.address} gives the type {code}, which is none of Megatron's integers")
    size, width = MEGATRON_HEADER.size + 12 * sequences + 8 * bounds, np.dtype(MEGATRON_TYPES[code]).itemsize
    if sequences and index.size == size + sequences:
        raise UserError(f"{index.address} gives each sequence a mode, as for multimodal data, which is not read")
    _check_size(index, size, "its header")
    lengths = index.array("<i4", max(0, sequences - 1), sequences, MEGATRON_HEADER.size)
    offsets = index.array("<i8", max(0, sequences - 1), sequences, MEGATRON_HEADER.size + 4 * sequences)
    _check_size(file, int(offsets.sum()) + int(lengths.sum()) * width, index.address)
    ends = MegatronIndex(index, bounds - 1, file.size // width, sequences, width)
    if sequences and bounds < 2:
        raise ends.damaged()
    return Shard(file, MEGATRON_TYPES[code], ends.tokens, index=ends)


def _datatrove(found: TokenFile, head: bytes, named_type: str | None, vocabulary: int) -> Shard:
    file, index, mask = found.file, found.index, found.mask
    metadata = found.companions.get(".ds.metadata")
    stated = metadata and re.match(rb".*\|([24])\r?\n(\d+)", metadata.read(0, HEAD))
    if stated:
        dtype, tokens = f"<u{int(stated[1])}", int(stated[2])
        _check_size(file, tokens * int(stated[1]), "its metadata")
    else:
        bare = _bare(file, head, named_type, vocabulary)
        dtype, tokens = bare.dtype, bare.tokens
    if mask:
        _check_size(mask, tokens, file.address)
    if not index:
        return Shard(file, dtype, tokens, mask=mask)
    documents = index.size // 8
    last = int(index.array("<i8", max(0, documents - 1), documents).sum())
    if index.size % 8 or last != tokens:
        raise UserError(
            f"{file.address} has {tokens:,} tokens of {np.dtype(dtype).itemsize} bytes, but its index ends at "
            f"{last:,}. One of the two is cut short, or the width is wrong (data.token_dtype)"
        )
    return Shard(file, dtype, tokens, index=Index(index, documents, tokens), mask=mask)
