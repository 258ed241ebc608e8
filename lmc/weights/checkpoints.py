"""The checkpoints of a run: which exist, which is best, and how one is added or removed without risk.

A checkpoint is `checkpoints/STEP/`, holding `arrays/` and `checkpoint.json`. While it is being written or deleted, an
empty file `STEP.unfinished` stands beside it. That needs no renaming, so it works alike on disks and in buckets. It
marks an interrupted save, which is safe to remove, whereas a damaged checkpoint is never removed.
"""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from etils import epath
from jax import Array, process_count

from lmc.config.migration import FORMAT_VERSION, current_notes
from lmc.data.fingerprint import hash_of
from lmc.errors import UserError
from lmc.parallel import hosts
from lmc.weights import arrays
from lmc.weights.arrays import ArrayInfo, Damaged
from lmc.weights.run_status import MANIFEST, best_of, parse_manifest, saved_steps
from lmc.weights.storage import copy_tree, free_name, is_remote, is_storage_error, listing, write_file, writing

log = logging.getLogger(__name__)

PARAMS = "params."  # the prefix of the model's own arrays


@dataclass(frozen=True)
class Checkpoint:
    path: epath.Path
    step: int
    entries: dict[str, ArrayInfo]
    notes: dict[str, Any]  # whatever else the run needs in order to go on, as JSON
    score: float | None = None  # the validation loss, if it was taken and finite
    measure: str | None = None  # the metric and data behind the score; only scores of one measure are compared

    @classmethod
    def open(cls, path: epath.Path) -> "Checkpoint":
        try:
            manifest = parse_manifest(arrays.retried((path / MANIFEST).read_bytes), path)
        except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"Checkpoint {path} is damaged: {MANIFEST} cannot be read ({error}).") from None
        except Exception as error:
            if not is_storage_error(error):
                raise
            raise arrays.unreadable(path / MANIFEST, error) from None
        entries = {name: ArrayInfo(tuple(shape), *rest) for name, (shape, *rest) in manifest["entries"].items()}
        return cls(path, manifest["step"], entries, current_notes(manifest), manifest["score"], manifest["measure"])

    def write_manifest(self) -> None:
        manifest = {name: value for name, value in vars(self).items() if name != "path"}
        manifest = json.loads(json.dumps({"format_version": FORMAT_VERSION} | manifest))  # as a reader will see it
        write_file(self.path / MANIFEST, json.dumps({"digest": hash_of(manifest)} | manifest))

    def read(self, wanted: Mapping[str, Any]) -> dict[str, Array]:
        """The verified arrays for these ShapeDtypeStructs, on whatever mesh their shardings name."""
        for name, like in wanted.items():
            if name not in self.entries or self.entries[name].shape != like.shape:
                raise UserError(f"Checkpoint {self.path} has no {name} of shape {like.shape}: it is another model's.")
        try:
            return arrays.read(self.path / "arrays", self.entries, wanted)
        except Damaged as error:
            raise Damaged(f"Checkpoint {self.path} is damaged: {error}.") from None

    def read_params(self, wanted: Mapping[str, Any]) -> dict[str, Array]:
        """As `read`, by the model's own names."""
        found = self.read({PARAMS + name: like for name, like in wanted.items()})
        return {name: found[PARAMS + name] for name in wanted}

    @property
    def param_names(self) -> frozenset[str]:
        return frozenset(name.removeprefix(PARAMS) for name in self.entries if name.startswith(PARAMS))

    @property
    def fingerprint(self) -> str:
        """A hash of the model's weights."""
        return hash_of({name: entry for name, entry in self.entries.items() if name.startswith(PARAMS)})


def open_all(folder: epath.Path, steps: Iterable[int]) -> list[Checkpoint]:
    """Those of these checkpoints whose manifests are intact. The others are named in a warning."""
    found = []
    for step in steps:
        try:
            found.append(Checkpoint.open(folder / str(step)))
        except Damaged as error:
            log.warning("%s", error)
    return found


class CheckpointWriter:
    """Adds checkpoints in the background, one at a time, and then deletes those no longer needed.

    It keeps the last, the best of each measure, and those whose notes say "keep". All hosts call every method.
    `check_owner` raises if the folder is no longer this run's to change.
    """

    def __init__(self, folder: epath.Path, check_owner: Callable[[], None] = lambda: None) -> None:
        self.folder, self._check_owner = folder, check_owner
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self.kept = open_all(folder, hosts.on_leader(self._tidy))

    @property
    def best(self) -> Checkpoint | None:
        return best_of(self.kept)

    def improves(self, score: float, measure: str) -> bool:
        rivals = [each.score for each in self.kept if each.measure == measure and each.score is not None]
        return math.isfinite(score) and score < min(rivals, default=math.inf)

    def save(
        self,
        step: int,
        values: Mapping[str, Array],
        notes: dict[str, Any],
        score: float | None = None,
        measure: str | None = None,
        *,
        prune: bool = True,
    ) -> None:
        """Begin to save a step. If it is the last one saved, only its score and notes are replaced."""
        self.wait()
        path, score = self.folder / str(step), score if score is not None and math.isfinite(score) else None
        written: Callable[[], None] | None = None
        if self.kept and self.kept[-1].step == step:
            new = replace(self.kept.pop(), notes=notes, score=score, measure=measure)
        else:
            new = Checkpoint(path, step, arrays.entries(values), notes, score, measure)
            hosts.on_leader(lambda: self._reserve(path))
            with writing(f"checkpoint {path}"):
                written = arrays.start_writing(path / "arrays", values)
        self.kept.append(new)
        stale = [each for each in self.kept if prune and not self._needed(each)]
        self.kept = [each for each in self.kept if each not in stale]
        self._pending = self._background.submit(self._finish, new, written, stale, hosts.is_leader())

    def keep_last(self) -> None:
        """Exempt the last checkpoint from pruning."""
        last = self.kept[-1]
        self.save(last.step, {}, last.notes | {"keep": True}, last.score, last.measure, prune=False)

    def adopt(self, others: Sequence[Checkpoint]) -> None:
        """Copy in another run's checkpoints, oldest first. All stay marked as unfinished until all are here."""
        paths = [self.folder / str(other.step) for other in others]

        def copy() -> None:
            with writing(self.folder):
                for other, path in zip(others, paths, strict=True):
                    self._reserve(path)
                    copy_tree(other.path, path)
                    if Checkpoint.open(other.path) != other:  # a fork gives it notes of its own
                        replace(other, path=path).write_manifest()
                for path in reversed(paths):
                    _marker(path).unlink()

        hosts.on_leader(copy)
        self.kept = [replace(other, path=path) for other, path in zip(others, paths, strict=True)]

    def check(self) -> None:
        """Raise the error of a save that has failed. Does not wait, and concerns this host alone."""
        if self._pending and self._pending.done():
            self._pending.result()

    def wait(self) -> None:
        """Return once the last save is safely stored."""
        if self._pending:
            pending, self._pending = self._pending, None
            hosts.together(pending.result)

    def close(self) -> None:
        """Let a save in progress end, unless it needs other hosts, which may be gone."""
        self._background.shutdown(wait=process_count() == 1)

    def set_aside(self, step: int) -> None:
        """Keep a damaged checkpoint under another name, so that its step can be saved again."""

        def rename() -> None:
            path = self.folder / str(step)
            with writing(self.folder):
                log.warning("Moved the damaged checkpoint to %s.", path.rename(free_name(path, "damaged")))

        hosts.on_leader(rename)
        self.kept = [each for each in self.kept if each.step != step]

    def _needed(self, checkpoint: Checkpoint) -> bool:
        return (
            checkpoint is self.kept[-1]
            or checkpoint is best_of(each for each in self.kept if each.measure == checkpoint.measure)
            or checkpoint.notes.get("keep", False)
        )

    def _reserve(self, path: epath.Path) -> None:
        with writing(f"checkpoint {path}"):
            self._check_owner()
            write_file(_marker(path), b"")
            if not is_remote(path):
                path.mkdir(exist_ok=True)

    def _finish(self, new: Checkpoint, written: Callable[[], None] | None, stale: list[Checkpoint], lead: bool) -> None:
        with writing(f"checkpoint {new.path}"):
            try:
                if written:
                    written()
                if not lead:
                    return
                if written:
                    arrays.check_written(new.path / "arrays", new.entries)
                self._check_owner()
                new.write_manifest()
            except OSError:
                if written and lead:
                    with suppress(OSError):
                        _remove(new.path)  # give the space back
                raise
            Checkpoint.open(new.path)  # older checkpoints are deleted only once this one opens
            if written:
                _marker(new.path).unlink()
            for old in stale:
                write_file(_marker(old.path), b"")
                _remove(old.path)

    def _tidy(self) -> list[int]:
        with writing(self.folder):
            for marker in map(self.folder.joinpath, listing(self.folder)):
                if marker.suffix == ".unfinished" and marker.stem.isdecimal():
                    log.info("Removing %s, which an earlier run left unfinished.", self.folder / marker.stem)
                    _remove(self.folder / marker.stem)
        return saved_steps(self.folder)


def write_params(
    folder: epath.Path, params: Mapping[str, Array], notes: dict[str, Any], check_owner: Callable[[], None]
) -> None:
    """Save bare weights as the checkpoint of step 0. All hosts call this."""
    with closing(CheckpointWriter(folder, check_owner)) as writer:
        writer.save(0, {PARAMS + name: array for name, array in params.items()}, notes)
        writer.wait()


def _marker(path: epath.Path) -> epath.Path:
    return path.with_name(f"{path.name}.unfinished")


def _remove(path: epath.Path) -> None:
    path.rmtree(missing_ok=True)
    _marker(path).unlink()
