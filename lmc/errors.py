"""The errors that end a command with a message instead of a traceback."""

import importlib
import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from types import ModuleType


class UserError(Exception):
    """A mistake in options or files. The message names the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run that could not go on: divergence, a full disk, a lost host. Exit status 1."""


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
