"""Tables that show what each option does.

A row maps a command line to facts. Its last flag is the one on trial: the facts must hold with that flag, and must not
hold without it. Where a test in another folder already shows an option's effect, `shown_by` names it instead.
"""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from lmc.cli.main import main
from lmc.config.resolve import resolve
from lmc.errors import UserError
from tests.support import load_config

TRIED = set()  # "model.width" or "lmc plan --devices", for each row
POINTERS = {}  # the same names, and the tests that show them

TINY = "--model.layers 1 --model.heads 4 --model.width 16 --model.ffn_width 24 --model.dropout 0"
TINY += " --data.batch_size 8 --data.length 8 --mesh.data 1"


class Case(NamedTuple):
    words: tuple[str, ...]
    control: tuple[str, ...]  # all but the last flag
    facts: dict

    def assert_shown(self, observe):
        """`observe(*words)` returns facts by name. A refusal is the fact "refused", which a row must ask about."""
        seen, otherwise = (self._observed(observe, words) for words in (self.words, self.control))
        assert self.facts == seen, f"expected {self.facts}, but saw {seen}"
        assert self.facts != otherwise, f"{self.facts} holds without the last flag too"

    def _observed(self, observe, words):
        try:
            facts = observe(*words)
        except UserError as error:
            if "refused" not in self.facts:
                raise
            facts = {"refused": str(error)}
        return {name: facts.get(name) for name in self.facts}


class Has(str):
    """Equal to any text that contains it."""

    def __eq__(self, other):
        return isinstance(other, str) and str(self) in other


def cases(rows, base="", commands=()):
    """Give a test each row as `case`. With `commands`, the flags are theirs, and the command is the first word."""
    found = []
    for command in commands or [""]:
        for flags, facts in rows.items():
            words = tuple(shlex.split(f"{command} {base} {flags}"))
            last = max(place for place, word in enumerate(words) if word.startswith("--"))
            TRIED.add(f"lmc {command} {words[last]}" if command else words[last].removeprefix("--"))
            found.append(pytest.param(Case(words, words[:last], facts), id=f"{command} {flags}".strip()))
    return pytest.mark.parametrize("case", found)


def shown_by(test, *names):
    POINTERS.update(dict.fromkeys(names, test))


def resolved(*words):
    """The config of a run whose data has 37 tokens and 40 steps in an epoch."""
    return resolve(load_config(words), vocab_size=37, steps_per_epoch=40, accelerator=False)


def output(*words):
    """What a command prints. A mistake is raised again."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(word) for word in words])
    if status:
        raise (UserError if status == 2 else AssertionError)(err.getvalue())
    return out.getvalue()
