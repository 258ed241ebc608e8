"""What a run's folder says of its checkpoints and of how it ended. Reading that needs no JAX."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar

from etils import epath

from lmc.config.migration import READABLE, check_version
from lmc.data.fingerprint import hash_of
from lmc.errors import DivergedError, RunError, UserError
from lmc.weights.storage import listing, reading, write_file

MANIFEST = "checkpoint.json"
FAILURE = "failure.json"
LOCK = ".lock"


class Scored(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def score(self) -> float | None: ...
    @property
    def measure(self) -> str | None: ...


S = TypeVar("S", bound=Scored)


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the finished checkpoints in a `checkpoints/` folder, oldest first."""
    with reading(folder):
        names = set(listing(folder))
    return sorted(int(name) for name in names if name.isdecimal() and f"{name}.unfinished" not in names)


def parse_manifest(content: bytes, checkpoint: epath.Path) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged."""
    manifest = json.loads(content)
    digest = manifest.pop("digest", None)
    if all(digest != hash_of(manifest | {"format_version": version}) for version in READABLE):
        check_version(manifest, f"Checkpoint {checkpoint}")  # a newer one must not be set aside as damaged
        raise ValueError("it does not match its checksum")
    return dict(manifest)


def best_of(checkpoints: Iterable[S]) -> S | None:
    """The earliest with the lowest score, among those measured as the newest scored one was."""
    scored = sorted((each for each in checkpoints if each.score is not None), key=lambda each: each.step)
    comparable = [each for each in scored if each.measure == scored[-1].measure]
    return min(comparable, key=lambda each: each.score or 0.0, default=None)


def describe_failure(error: BaseException) -> dict[str, str]:
    cause = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
    return {"status": "diverged" if isinstance(error, DivergedError) else "failed", "error": cause[:2000]}


def note_failure(folder: epath.Path, error: BaseException, options: Mapping[str, Any] | None = None) -> None:
    """`options` stand in for the config of a run that failed before it wrote one."""
    write_file(folder / FAILURE, json.dumps({**describe_failure(error), "options": options or {}}))
