"""The errors that end a command with a message instead of a traceback."""

import importlib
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


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. In a clone of lmc, run: pip install '.[{extra}]'"
        ) from None
