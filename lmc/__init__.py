"""A JAX/Flax trainer for transformer research. The names in `__all__` are the Python API: see docs/api.md."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from lmc.errors import RunError, UserError
from lmc.escapes import LogCleaner

if TYPE_CHECKING:
    from lmc.api import (
        Model,
        connect,
        evaluate,
        export,
        forward,
        generate,
        harness_model,
        load_config,
        load_model,
        merge,
        train,
    )
    from lmc.config import Config

__all__ = [
    "Config",
    "Model",
    "RunError",
    "UserError",
    "connect",
    "evaluate",
    "export",
    "forward",
    "generate",
    "harness_model",
    "load_config",
    "load_model",
    "merge",
    "train",
]

logging.getLogger(__name__).addHandler(LogCleaner())


def __getattr__(name: str) -> Any:
    """The API loads at its first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'lmc' has no attribute {name!r}")
    return getattr(importlib.import_module("lmc.api"), name)


def __dir__() -> list[str]:
    return __all__
