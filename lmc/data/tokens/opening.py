"""From a path to splits of tokens."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from lmc.config.addresses import is_pattern
from lmc.config.data import DataConfig
from lmc.data.fingerprint import hash_of
from lmc.data.formats import SplitKind
from lmc.data.media.files import MediaRoot
from lmc.data.sampling import spread
from lmc.data.sources.splits import SPLIT_NAMES, DataSource, Split
from lmc.data.tokenizers import Tokenizer
from lmc.data.tokens.foreign import COMPANIONS, TokenFile, open_shard
from lmc.data.tokens.manifest import (
    JOB,
    MANIFEST,
    Manifest,
    SplitEntry,
    checked_shards,
    read_manifest,
)
from lmc.data.tokens.shards import Marks, TokenRun
from lmc.data.tokens.storage import SizedFile, find, listing, side_by_side
from lmc.errors import UserError

TOKEN_FILE = re.compile(r"\.(bin|idx|ds)$")
SAMPLES, SAMPLE = 32, 2048  # stretches of a split that are read at the start, and their length
NO_FACTS: dict[str, Any] = {"counts": {}, "places": {}, "formats": {}, "unused": {}, "trained": None}
LAYOUT = ("task_templates", "question_system", "text_field")  # Prompts are laid out by these too.


class Opened(NamedTuple):
    run: TokenRun
    digest: str
    facts: dict[str, Any]


class Stored(NamedTuple):
    """The `stored` of a `Split`. Ids cannot be checked, nor a bare file's width known, until there is a tokenizer."""

    open: Callable[[Tokenizer], Opened]
    manifest: Manifest | None = None


def holds_tokens(dataset: str, path: str) -> bool:
    """Files that are given as text count if they can be nothing but tokens."""
    if dataset != "text":
        return dataset == "tokens"
    folder = os.path.expanduser(path)
    if not os.path.isdir(folder):
        return bool(TOKEN_FILE.search(path))
    names = [name for name in os.listdir(folder) if not name.startswith(".")] if os.access(folder, os.R_OK) else []
    files = [name for name in names if re.search(r"\.(bin|idx|ds(\.\w+)?)$", name)]
    return "train.bin" in names or 0 < len(files) == len(names) or bool(MANIFEST in names and read_manifest(folder))


def open_tokens(path: str, weight: float, config: DataConfig, whole_file: bool) -> DataSource:
    if not path:
        raise UserError("No data is given: set data.path (--data-path) to the folder of shards, or a file of tokens")
    path = os.path.expanduser(path).removesuffix(f"/{MANIFEST}").rstrip("/")
    manifest = None if is_pattern(path) or TOKEN_FILE.search(path) else read_manifest(path)
    splits = _prepared_splits(path, manifest) if manifest else _foreign_splits(path, config, whole_file)
    return DataSource("tokens", path, weight, splits, MediaRoot(None), "")


def _no_records() -> Any:
    return iter(())


def _sample(run: TokenRun) -> str:
    """A hash of stretches from all through the tokens. Reading them finds ids of another tokenizer."""
    starts = [number * SAMPLE for number in spread(range(-(-len(run) // SAMPLE)), SAMPLES)]
    stretches = side_by_side(lambda start: run.read(start, start + SAMPLE), starts)
    arrays = [array for stretch in stretches for array in stretch[1:] if array is not None]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _prepared_splits(folder: str, manifest: Manifest) -> dict[str, Split]:
    layout = {f"data.{name}": value for name, value in manifest.options.items() if name in LAYOUT}

    def opened(entry: SplitEntry, tokenizer: Tokenizer) -> Opened:
        run = TokenRun(checked_shards(folder, entry, manifest.dtype), tokenizer.vocab_size, Marks())
        _sample(run)
        facts = entry.facts | {"layout": layout, "prompt_format": manifest.prompt_format}
        return Opened(run, hash_of([entry.kind, [shard.sha256 for shard in entry.shards]]), facts)

    splits: dict[str, Split] = {}
    for name, entry in manifest.splits.items():
        stored = Stored(partial(opened, entry), manifest)
        label = f"{folder}/{name}, from {entry.name}"
        splits[name] = Split(label, None, _no_records, entry.kind, held_out=entry.held_out, stored=stored)
    return splits


def _token_files(path: str) -> list[TokenFile]:
    """Those in a folder, of a pattern, or of one name, which for Megatron's may lack the ending."""
    files = listing(re.sub(r"\.idx$", ".bin", path)) or listing(f"{path}.bin")
    is_folder = not (is_pattern(path) or TOKEN_FILE.search(path) or find(f"{path}.bin"))
    if is_folder and find(f"{path}/{JOB}"):
        raise UserError(f"lmc prepare has not finished {path}. Run the same command again, and it goes on")
    known = {file.address: file for file in files}
    if f"{path}/train/000000.ds" in known and any(address.startswith(f"{path}/tokenizer/") for address in known):
        raise UserError(
            f"{path}/{MANIFEST} is missing or damaged, so its shards may be too. Copy the folder again, or read those "
            f"that are there by a pattern: '{path}/*/*.ds'"
        )

    def with_companions(file: SizedFile) -> TokenFile:
        stem, ending = os.path.splitext(file.address)
        found = {end: (known.get if is_folder else find)(stem + end) for end in COMPANIONS[ending]}
        return TokenFile(file, {end: companion for end, companion in found.items() if companion})

    for address in known if is_folder else ():
        tokens = re.sub(r"\.idx$", ".bin", re.sub(r"(?<=\.ds)\.index$", "", address))
        if tokens not in known:
            raise UserError(f"{address} is the index of {tokens}, which is missing")
    found = side_by_side(with_companions, [file for file in files if file.address.endswith(tuple(COMPANIONS))])
    if not found:
        fault = f"{path} has no {MANIFEST} and no .bin or .ds files" if files else f"There is nothing at {path}"
        raise UserError(
            f"{fault}. To make shards of text or records, use lmc prepare. In data.valid or data.mixture, an item of "
            "another kind names it, as in text:PATH"
        )
    return found


def _by_split(files: Sequence[TokenFile], skip_others: bool) -> dict[str, list[TokenFile]]:
    """A file is in the split that is a word of its name, or of its folder's. Where none says train, the rest train."""
    root = os.path.commonpath([os.path.dirname(found.file.address) for found in files])
    splits: dict[str, list[TokenFile]] = {}
    for found in files:
        words = re.findall("[a-z]+", os.path.normpath(found.file.address).removeprefix(root).lower())
        named = [split for split, names in SPLIT_NAMES.items() if set(names) & set(words)]
        splits.setdefault("+".join(named), []).append(found)
    if len(splits) == 1:
        return {"train": list(files)}
    others = splits.pop("", [])
    for name in splits:
        if "+" in name:
            raise UserError(f"{splits[name][0].file.address} is named like the splits {name}: rename it")
    if others and "train" in splits and not skip_others:
        raise UserError(
            f"The splits of tokens go by their names, and none has {others[0].file.address}. Put train in its name, "
            "or leave it out with --data.skip_other_files"
        )
    return ({"train": others} if others else {}) | splits


def _foreign_splits(path: str, config: DataConfig, whole_file: bool) -> dict[str, Split]:
    by_split = _by_split(_token_files(path), config.skip_other_files)

    @cache
    def whole(split: str, vocabulary: int) -> list[Any]:
        return side_by_side(partial(open_shard, named_type=config.token_dtype, vocabulary=vocabulary), by_split[split])

    def opened(split: str, part: str | None, tokenizer: Tokenizer) -> Opened:
        shards, heads = zip(*whole(split, tokenizer.vocab_size), strict=True)
        # llm.c's files for Llama 3 have only the start token between documents.
        start_id = next((own for own in tokenizer.start_ids[:1] if own != tokenizer.eos_id), None)
        marks = Marks() if shards[0].index or config.join_documents else Marks(start_id, tokenizer.eos_id)
        run = TokenRun(shards, tokenizer.vocab_size, marks)
        if part:
            cut = len(run) * 9 // 10
            cut = int(run.boundaries(cut, min(cut + 1, len(run)))[:1].sum()) or cut  # so that no document is in both
            run = TokenRun(shards, tokenizer.vocab_size, marks, *((0, cut) if part == "train" else (cut,)))
        return Opened(run, hash_of([heads, len(run), _sample(run)]), NO_FACTS)

    def split_of(split: str, part: str | None = None, label: str = "") -> Split:
        first, *others = by_split[split]
        for what, companion in {"index": attrgetter("index"), "loss mask": attrgetter("mask")}.items():
            for other in (other for other in others if bool(companion(other)) != bool(companion(first))):
                lacking, having = (own.file.address for own in ((other, first) if companion(first) else (first, other)))
                raise UserError(f"{lacking} has no {what}, though {having} has one: restore it")
        name = label + first.file.address + f" and {len(others):,} more" * bool(others)
        stored = Stored(partial(opened, split, part))
        kind: SplitKind = "documents" if first.index else "text"
        return Split(name, None, _no_records, kind, held_out="tail" if part else None, stored=stored)

    splits = {split: split_of(split) for split in by_split}
    if whole_file and len(splits) == 1:
        return {"valid": splits["train"]}
    if "train" in splits and "valid" not in splits:
        splits["valid"] = split_of("train", "valid", "the last tenth of ")
        splits["train"] = split_of("train", "train", "the first nine tenths of ")
    return splits
