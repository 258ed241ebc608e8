"""From dotted names and raw values to a checked section, or to a message that names the option."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from lmc.config.aliases import with_spellings
from lmc.config.section import Section
from lmc.errors import UserError

S = TypeVar("S", bound=Section)


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def validated(section: type[S], flat: Mapping[str, Any]) -> S:
    try:
        return section.model_validate(nested(flat))
    except ValidationError as error:
        problems = dict.fromkeys(map(_describe, error.errors(include_url=False)))
        raise UserError(with_spellings("\n".join(problems))) from None


def _describe(problem: Any) -> str:
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return message if "." in message.split()[0] or not name or name in message else f"{name}: {message}"
    if problem["type"] in ("extra_forbidden", "missing"):
        return f"{name}: {'no such key' if problem['type'] == 'extra_forbidden' else 'this key is required'}"
    got = "the value is empty" if problem["input"] in (None, "") else f"got {str(problem['input'])[:80]!r}"
    return f"{name}: {message[0].lower()}{message[1:]}; {got}"
