"""A folder that `lmc prepare` wrote: shards in datatrove's layout, their tokenizer, and a manifest that comes last."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from lmc.config.addresses import is_address
from lmc.config.data import DataConfig
from lmc.data.formats import SplitKind
from lmc.data.sampling import spread
from lmc.data.tokenizers import Tokenizer, load_tokenizer
from lmc.data.tokens.shards import Index, Shard
from lmc.data.tokens.storage import WORK, SizedFile, find, listing, side_by_side
from lmc.errors import UserError

MANIFEST, JOB = "manifest.json", f"{WORK}/job.json"
FORMAT = "lmc-shards-1"
ARRAY_ENDINGS = {"tokens": ".ds", "ends": ".ds.index", "trained": ".ds.loss"}  # of the file that holds each array
# The options of `data` that do their work before there are tokens, in training as in `lmc prepare`.
APPLIED = (
    *("subset", "splits", "holdout", "skip_other_files", "raw_text", "format", "text_field", "field_map", "documents"),
    *("tokenizer", "special_tokens", "task_templates", "question_system"),
)
HASHED = 2**26  # bytes of a local split, up to which every start compares its checksums
LOOKED_UP = 16  # shards in a bucket whose sizes are checked at the start. The others' are when they are first read.


class ShardEntry(BaseModel):
    name: str = Field(pattern=r"^[a-z]+/\d+$")
    tokens: int = Field(gt=0)
    documents: int = Field(ge=0)  # none in running text
    sha256: dict[Literal["tokens", "ends", "trained"], str]


class SplitEntry(BaseModel):
    name: str
    kind: SplitKind
    held_out: Literal["hash", "tail"] | None
    facts: dict[str, Any]  # those of a `Tally`, and the count of `trained` tokens
    shards: list[ShardEntry]


class Manifest(BaseModel):
    format: str = FORMAT
    job: dict[str, Any]  # all that the shards depend on, so that another job is never mixed in
    options: dict[str, Any]
    tokenizer: str  # its fingerprint
    dtype: Literal["<u2", "<u4"]
    prompt_format: str | None
    splits: dict[Literal["train", "valid", "test"], SplitEntry]


def applied_options(config: DataConfig) -> dict[str, Any]:
    """Those of them that are off their default, as JSON. A tokenizer's folder goes by its name alone."""
    given = config.model_dump(mode="json", include=set(APPLIED), exclude_defaults=True) | config.plugin_values()
    if config.tokenizer and os.path.isabs(config.tokenizer):
        given["tokenizer"] = os.path.basename(config.tokenizer)
    return dict(json.loads(json.dumps(given)))


def read_manifest(folder: str) -> Manifest | None:
    """None if the folder has none, or another tool's."""
    file = find(f"{folder}/{MANIFEST}")
    if file is None or b'"lmc-shards-' not in (start := file.read(0, 64)):
        return None
    if f'"{FORMAT}"'.encode() not in start:
        raise UserError(f"{file.address} is from a later version of lmc: upgrade it, or prepare the data again")
    try:
        return Manifest.model_validate_json(file.read())
    except ValidationError as error:
        raise UserError(f"{file.address} is damaged ({error.errors()[0]['msg']}): restore it from a copy") from None


def stored_tokenizer(folder: str, fingerprint: str) -> Tokenizer:
    files = listing(f"{folder}/tokenizer")
    with tempfile.TemporaryDirectory() as copy:
        for file in files:
            Path(copy, os.path.basename(file.address)).write_bytes(file.read())
        try:
            if (tokenizer := load_tokenizer(copy)).fingerprint == fingerprint:
                return tokenizer
        except UserError as error:
            if "This needs" in str(error):  # an extra
                raise
    raise UserError(f"{folder}/tokenizer is missing or damaged: restore it, or run its lmc prepare again")


def shard_of(folder: str, entry: ShardEntry, dtype: str) -> Shard:
    def file(array: str, size: int) -> SizedFile:
        return SizedFile(f"{folder}/{entry.name}{ARRAY_ENDINGS[array]}", size)

    index = Index(file("ends", 8 * entry.documents), entry.documents, entry.tokens) if entry.documents else None
    mask = file("trained", entry.tokens) if "trained" in entry.sha256 else None
    return Shard(file("tokens", entry.tokens * np.dtype(dtype).itemsize), dtype, entry.tokens, 0, index, mask)


def checked_shards(folder: str, split: SplitEntry, dtype: str) -> list[Shard]:
    """A split's shards, after the checks that take no time."""
    shards = [shard_of(folder, entry, dtype) for entry in split.shards]
    if is_address(folder):
        side_by_side(SizedFile.check, [file for n in spread(range(len(shards)), LOOKED_UP) for file in shards[n].files])
        return shards
    files = [file for shard in shards for file in shard.files]
    for file in files:
        file.check()
    if sum(file.size for file in files) <= HASHED:
        for entry, shard in zip(split.shards, shards, strict=True):
            check_contents(shard, entry.sha256)
    return shards


def check_contents(shard: Shard, checksums: Mapping[Any, str]) -> None:
    for file in shard.files:
        if hashlib.sha256(file.read()).hexdigest() not in checksums.values():
            raise UserError(
                f"{file.address} is damaged: it does not have the manifest's checksum. Restore it, or delete it and "
                "run its lmc prepare again"
            )
