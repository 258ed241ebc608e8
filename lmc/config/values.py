"""Options as plain values that can be compared and shown, where no checked config is needed or to be had."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from lmc.config.files import saved_tree
from lmc.config.loading import FIELDS, OPTIONS

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def saved_options(content: bytes, name: str) -> dict[str, Any]:
    """Every option of a run's config.yaml, as JSON's types. They are not checked, so no plug-in is needed."""

    def leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]

    given = dict(leaves(saved_tree(content, name), ""))
    defaults = to_jsonable_python({option: field.default for option, field in OPTIONS.items()})
    return dict(defaults) | {option: typed(option, value) for option, value in given.items()}


def typed(option: str, value: Any) -> Any:
    """A value that was read as text, as the type of JSON that its option takes, if it fits that."""
    with suppress(ValueError, TypeError):
        if option not in FIELDS:
            return json.loads(value)
        return to_jsonable_python(_adapter(FIELDS[option].annotation).validate_python(value))
    return value
