"""The errors that end a command with a message instead of a traceback."""

import importlib
import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from types import ModuleType

from lmc.escapes import spelt_out


class _Message(Exception):
    def __str__(self) -> str:
        return spelt_out(super().__str__())


class UserError(_Message):
    """A mistake in options or files. The message names the cause and the fix."""

    status = 2  # with which the command exits


class RunError(_Message):
    """A run that could not go on, as after divergence."""

    status = 1


class DivergedError(RunError):
    """A run whose loss or gradients are no longer finite."""


class TransientError(RunError):
    """A fault that may pass, such as a lost host or a failed write. Launchers start the run again."""

    status = 75  # EX_TEMPFAIL


def is_out_of_memory(error: BaseException) -> bool:
    cause = str(error).partition("\n")[0]
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence offering the known word nearest to a misspelt one, or nothing if none is near."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def install_command(extra: str) -> str:
    """It names the extra's own packages, since the clone or wheel that lmc came from may be gone."""
    from importlib.metadata import requires  # slow to import, and --help must be quick

    lines = [line.partition(";") for line in requires("lmc") or ()]
    packages = [package.strip() for package, _, marker in lines if f'extra == "{extra}"' in marker]
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, from lmc's extra {extra}. Install it with: {install_command(extra)}"
        ) from None
