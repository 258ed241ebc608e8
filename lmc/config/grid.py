"""The grid of a sweep: its axes, as `--sweep KEY=A,B,C` gives them, and its points."""

import itertools
import json
import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lmc.config.aliases import with_spellings
from lmc.config.files import parse_yaml
from lmc.config.identity import digest
from lmc.config.loading import accepts, flatten
from lmc.config.values import typed
from lmc.errors import UserError

MAX_POINTS = 1000  # which is also what a Slurm array may hold by default
MAX_VALUE, MAX_NAME = 40, 200  # characters in a folder's name


class AxisValue(NamedTuple):
    option: str
    value: Any  # as JSON's types, so that 1e-3 and 0.001 are one
    words: list[str]  # that give it to `lmc train`


class Point(NamedTuple):
    choices: tuple[AxisValue, ...]

    @property
    def options(self) -> dict[str, Any]:
        return {choice.option: choice.value for choice in self.choices}

    @property
    def words(self) -> list[str]:
        return [word for choice in self.choices for word in choice.words]

    @property
    def name(self) -> str:
        """Of its folder. It depends on neither the spelling nor the order of the axes, nor on the other points."""
        name = ",".join(f"{option}={_in_a_name(value)}" for option, value in sorted(self.options.items()))
        return name if len(name) <= MAX_NAME else f"{name[:MAX_NAME]}-{digest(self.options, ())}"


def grid(sweeps: Sequence[str], flags: Collection[str]) -> list[Point]:
    """Every combination, with the last axis changing fastest. `flags` are the options that were given plainly."""
    axes = [_axis(text) for text in sweeps]
    options = [axis[0].option for axis in axes]
    for option in options:
        if options.count(option) > 1:
            raise UserError(with_spellings(f"{option} is swept twice. Put all its values in one --sweep."))
        if option in flags:
            raise UserError(with_spellings(f"{option} is both swept and given as a flag. Leave one of them out."))
    if (size := math.prod(map(len, axes))) > MAX_POINTS:
        raise UserError(f"The grid has {size:,} points, and a sweep takes at most {MAX_POINTS:,}.")
    return [Point(choices) for choices in itertools.product(*axes)]


def _axis(text: str) -> list[AxisValue]:
    key, _, listed = text.partition("=")
    try:
        values = parse_yaml(f"[{listed}]", f"--sweep {key}")
    except UserError:
        values = None
    if not (key and values and isinstance(values, list)):
        raise UserError(
            f"--sweep takes KEY=A,B,C; got {text[:200]}. Write a list as [A,B], and put a value that holds commas or "
            """other signs in quotes, as in --sweep 'data.path="a,b.txt","*.md"'."""
        )
    choices = [_choice(key.strip().lstrip("-"), value) for value in values]
    seen: dict[str, Any] = {}
    for given, choice in zip(values, choices, strict=True):
        if (same := json.dumps(choice.value)) in seen:
            raise UserError(f"--sweep {key}: {seen[same]} and {given} are the same value.")
        seen[same] = given
    return choices


def _choice(key: str, given: Any) -> AxisValue:
    given = "null" if given is None else given
    found = flatten({key: given})
    if isinstance(given, dict) or not found:
        raise UserError(f"--sweep {key}: the key must name one option, and a value with {{}} or ': ' needs quotes.")
    option, value = next(iter(found.items()))
    if isinstance(given, str):
        return AxisValue(option, typed(option, value), [f"--{key}={given}"])
    if not (isinstance(given, list) and accepts(option, tuple)):
        raise UserError(f"--sweep {key}: {option} takes no list. If that is text, put it in quotes.")
    items = [item if isinstance(item, str) else json.dumps(item) for item in given]
    return AxisValue(option, typed(option, value), [f"--{key}", *items])


def _in_a_name(value: Any) -> str:
    """Text that had to be changed gains a hash, so that a/c and b/c do not meet.

    A path keeps only its last part, since the folder's name is also the run's name in W&B.
    """
    items = value if isinstance(value, list) else [value]
    words = [item if isinstance(item, str) else json.dumps(item) for item in items]
    if not isinstance(value, str | list):
        return words[0]
    ends = [os.path.basename(word.rstrip("/")) for word in words]
    safe = "+".join(re.sub(r"[^\w.-]+", "_", end, flags=re.ASCII) for end in ends)
    if safe == "+".join(words) and 0 < len(safe) <= MAX_VALUE:
        return safe
    return f"{safe[-MAX_VALUE:].strip('_.') or 'empty'}-{digest({'': value}, ())}"
