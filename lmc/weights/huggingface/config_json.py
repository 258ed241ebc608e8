"""What every config.json shares: refusals and activations."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lmc.errors import UserError

Settings = dict[str, Any]  # a config.json
Options = dict[str, Any]  # of a ModelConfig, by dotted name

# The first name of each activation is the one that is written.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
}


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Name the file in each refusal. Its values have no schema, so a wrong one raises whatever it runs into."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}") from None
    except KeyError as error:
        raise UserError(f"{what} lacks a value for {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError, re.error) as error:
        raise UserError(f"{what} has a value of the wrong kind ({error}).") from None


def require(settings: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuse each setting that is present, and has none of the values that are implemented."""
    for name, values in allowed.items():
        if settings.get(name) is not None and settings[name] not in values:
            known = f" (only {', '.join(map(json.dumps, values))})" if values else ""
            raise UserError(f"{name} is {json.dumps(settings[name])[:100]}, which lmc does not implement{known}.")


def read_activation(settings: Settings, key: str) -> str:
    require(settings, **{key: tuple(ACTIVATIONS)})
    return ACTIVATIONS[settings[key]]


def write_activation(activation: str) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == activation)
