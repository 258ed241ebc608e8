"""A job and its folder: what is still to do there, and the manifest that ends it."""

import json
import os
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from lmc.config.addresses import is_address, is_pattern, refuse_secrets
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import DiskCache
from lmc.data.fingerprint import hash_of, token_dtype
from lmc.data.loader import longest_row, run_tokenizer
from lmc.data.options import check_options, check_prompt_format
from lmc.data.preparing.executors import Step
from lmc.data.preparing.plan import plan_source, tasks_of
from lmc.data.preparing.worker import RECEIPTS, Orders
from lmc.data.report import Report
from lmc.data.revisions import pinned_revisions
from lmc.data.sources.splits import WINDOWED
from lmc.data.tally import SKIPPED, Tally
from lmc.data.templates import template_name
from lmc.data.tokenizers import Tokenizer
from lmc.data.tokens import storage
from lmc.data.tokens.agreement import without_applied
from lmc.data.tokens.manifest import (
    JOB,
    MANIFEST,
    Manifest,
    ShardEntry,
    SplitEntry,
    applied_options,
    read_manifest,
    shard_of,
)
from lmc.data.tokens.opening import holds_tokens
from lmc.data.tokens.storage import WORK
from lmc.errors import TransientError, UserError

Receipt = dict[str, dict[str, Any]]  # for each split, the `facts` and the `shard`
SHARD = re.compile(r"(train|valid|test)/\d{6,}\.ds(\.index|\.loss)?")


class Job:
    """Opens the source and the folder `out`, and refuses all that it can before anything is written."""

    def __init__(
        self, config: DataConfig, model: ModelConfig, tokenizer: Tokenizer | None, out: str, valid_share: float | None
    ) -> None:
        self.out = out.rstrip("/") if is_address(out) else os.path.abspath(os.path.expanduser(out))
        config, cache = config.anchored(), DiskCache(config.cache_dir)
        _check_can_prepare(config, model, self.out)
        config = config.replace({"revisions": pinned_revisions(config, None, tokenizer is not None)})
        self._cache = cache  # While it lives, no other command evicts what the workers read.
        plan = plan_source(config, cache, valid_share)
        check_options(without_applied(config, [plan.source]), [plan.source], True, [])
        self.splits, self.threshold = plan.source.splits, plan.threshold
        self.source_folder = os.path.dirname(plan.source.prefix)
        self.tokenizer = run_tokenizer(config, model, [plan.source], tokenizer, cache)
        self.tasks = tasks_of(plan, self.tokenizer)
        self.dtype: Any = token_dtype(self.tokenizer.vocab_size).str
        # Records that are to fit stay whole, and the run that trains on them chooses its rows' length.
        length = max(config.length, longest_row(model)) if config.fits_length else config.length
        self.config = config.replace({"length": length, "fit_length": config.fits_length})
        self.identity = {f"data.{name}": value for name, value in applied_options(config).items()} | {
            "the tokenizer": self.tokenizer.fingerprint,
            "the source's contents": hash_of({name: [split.key, split.kind] for name, split in self.splits.items()}),
            "--valid-share": valid_share,
            "the number of tasks": len(self.tasks),
        }
        if any(split.kind not in WINDOWED for split in self.splits.values()):
            self.identity["data.prompt_format"] = template_name(self.tokenizer, config.prompt_format)
            self.identity["data.length"] = [length, self.config.eval_row_length]
        else:
            check_prompt_format(config.prompt_format, has_chats=False)
        self.manifest = read_manifest(self.out)
        self._check_folder()
        cache.trim(config.cache_gb)

    def _check_folder(self) -> None:
        if self.manifest:
            self._refuse_another(self.manifest.job)
            return
        note, held = storage.find(f"{self.out}/{JOB}"), _contents(self.out)
        begun = json.loads(note.read()) if note else None
        if begun and (begun["identity"] == self.identity or self.done()):
            self._refuse_another(begun["identity"])
            return
        # An attempt that ended no task, as on a bad record that has been mended since, gives way to this one.
        for name, size in held.items():
            if not (begun and (SHARD.fullmatch(name) or begun["files"].get(name) == size)):
                raise UserError(f"{self.out} is not empty, and lmc prepare did not make {name}: give another --out")
        for name in held:
            storage.remove(f"{self.out}/{name}")

    def _refuse_another(self, earlier: dict[str, Any]) -> None:
        if changed := [name for name in self.identity | earlier if self.identity.get(name) != earlier.get(name)]:
            raise UserError(
                f"{self.out} holds shards of another job, which differs in {' and '.join(changed[:3])}. Give another "
                "--out, or delete that folder"
            )

    def done(self) -> int:
        """The tasks that have left a receipt."""
        return len(storage.listing(f"{self.out}/{RECEIPTS}"))

    def _receipts(self) -> dict[int, Receipt]:
        files = storage.listing(f"{self.out}/{RECEIPTS}")
        contents = storage.side_by_side(storage.SizedFile.read, files)
        return {int(os.path.basename(file.address)): json.loads(own) for file, own in zip(files, contents, strict=True)}

    def missing(self) -> list[int]:
        """The tasks that never ended, or one of whose files has since gone or been cut."""
        sizes = {f"{self.out}/{name}": size for name, size in _contents(self.out).items()}
        if self.manifest:
            numbers, entries = set[int](), [shard for own in self.manifest.splits.values() for shard in own.shards]
        else:
            receipts = self._receipts()
            numbers = set(range(len(self.tasks))) - receipts.keys()
            entries = [ShardEntry(**own["shard"]) for one in receipts.values() for own in one.values() if own["shard"]]
        for entry in entries:
            if any(sizes.get(file.address) != file.size for file in shard_of(self.out, entry, self.dtype).files):
                numbers.add(int(os.path.basename(entry.name)))
        return sorted(numbers)

    def run(self, numbers: Sequence[int], plugins: Sequence[str], execute: Callable[[Step, int], None]) -> Manifest:
        """Have `execute(step, tasks)` do these tasks, and end the job."""
        files = {f"tokenizer/{name}": content for name, content in self.tokenizer.files().items()}
        note = json.dumps({"identity": self.identity, "files": {name: len(own) for name, own in files.items()}})
        if numbers:
            storage.write(self.out, JOB, note.encode())
        for name, content in files.items():
            if (stored := storage.find(f"{self.out}/{name}")) is None or stored.read() != content:
                storage.write(self.out, name, content)
        if numbers:
            options, faults = self.config.flat(given=True), f"{WORK}/faults-{secrets.token_hex(4)}"
            orders = Orders(self.out, note, options, plugins, self.tokenizer.fingerprint, self.threshold, self.tasks)
            step = Step(orders, numbers, faults)
            execute(step, len(numbers))
            step.raise_any_fault()
            if left := self.missing():
                raise TransientError(
                    f"{len(left):,} of {len(self.tasks):,} tasks left no shards in {self.out}, which every worker must "
                    "be able to write. The same command does what is missing"
                )
        manifest = self.manifest or self._write_manifest()
        storage.remove(f"{self.out}/{WORK}")
        return manifest

    def _write_manifest(self) -> Manifest:
        receipts, splits = [receipt for _, receipt in sorted(self._receipts().items())], dict[Any, SplitEntry]()
        for name, split in self.splits.items():
            own = [receipt[name] for receipt in receipts if name in receipt]
            shards, facts = [part["shard"] for part in own if part["shard"]], _summed([part["facts"] for part in own])
            facts["places"] = {what: list(map(self._relative, own)) for what, own in facts["places"].items()}
            splits[name] = SplitEntry(
                name=self._relative(split.name), kind=split.kind, held_out=split.held_out, facts=facts, shards=shards
            )
            if (skipped := facts["counts"].get(SKIPPED, 0)) > self.config.skip_bad:
                raise UserError(
                    f"{split.name} has {skipped:,} bad records, which is more than data.skip_bad "
                    f"({self.config.skip_bad}). The first: {facts['places'][SKIPPED][0]}"
                )
            report(name, splits[name]).check_targets()
        chats = any(splits["train"].facts["formats"].values())
        check_prompt_format(self.config.prompt_format, has_chats=chats)
        manifest = Manifest(
            job=self.identity,
            options=applied_options(self.config),
            tokenizer=self.tokenizer.fingerprint,
            dtype=self.dtype,
            prompt_format=template_name(self.tokenizer, self.config.prompt_format) if chats else None,
            splits=splits,
        )
        storage.write(self.out, MANIFEST, manifest.model_dump_json(indent=1).encode())
        return manifest

    def _relative(self, text: str) -> str:
        """Shards get published, so they do not tell where on this machine their source lay."""
        is_local = self.source_folder.startswith("/") and self.source_folder != "/"
        return text.replace(f"{self.source_folder}/", "") if is_local else text


def _contents(out: str) -> dict[str, int]:
    """The sizes of the files in a folder, hidden ones aside. Unlike `listing`, it does not pass over a run's."""
    if is_address(out):
        sizes = {file.address.removeprefix(f"{out}/"): file.size for file in storage.listing(out)}
    else:
        paths = [Path(out)] if os.path.isfile(out) else Path(out).rglob("*")
        files = (path for path in paths if path.is_symlink() or path.is_file())
        sizes = {str(path).removeprefix(f"{out}/"): path.lstat().st_size for path in files}
    return {name: size for name, size in sizes.items() if not name.startswith(".")}


def report(name: str, split: SplitEntry) -> Report:
    tokens = sum(shard.tokens for shard in split.shards)
    return Report.of(name, split.name, split.facts, tokens, split.facts["trained"])


def _summed(each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The facts of a split, from those of its tasks."""
    tally = Tally(0)
    for facts in each:
        tally.add(facts)
    trained = [facts["trained"] for facts in each if facts["trained"] is not None]
    return {
        "counts": dict(+tally.counts),
        **{name: tally.facts[name] for name in ("places", "formats", "unused")},
        "trained": sum(trained) if trained else None,
        "longest": tally.facts["longest"],
        "overlong": 0,  # Such records have been cut to fit.
    }


def _check_can_prepare(config: DataConfig, model: ModelConfig, out: str) -> None:
    refuse_secrets(out)
    dataset, path, _ = config.sources[0]
    refused = {
        "data.mixture: prepare each source into its own folder, and mix those in training": config.mixture,
        "media, which shards of tokens cannot hold: train on the records themselves": (
            model.slot_tokens or dataset in ("webdataset", "mock")
        ),
        "data.streaming, as its workers read files: name them, as in hf://datasets/OWNER/NAME/**/*.parquet": (
            config.streaming
        ),
        f"{path}, which holds tokens already: train on it with --dataset tokens": holds_tokens(dataset, path),
        "data.valid: give it to lmc train, which reads such sets from their source or from their own shards": (
            config.valid
        ),
        f"--out {out}, which lies in the data's own folder": f"{out}/".startswith(f"{path.rstrip('/')}/") and path,
        f"--out {out}, whose shards the data's pattern would match": (
            is_pattern(path) and re.match(glob_translate(path), f"{out}/train/000000.ds")
        ),
    }
    for what, applies in refused.items():
        if applies:
            raise UserError(f"lmc prepare does not take {what}")
