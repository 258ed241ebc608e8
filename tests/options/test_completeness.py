"""No option or flag comes without a test of what it does. See cases.py."""

import ast
import importlib
import re
from pathlib import Path

from lmc import plugins
from lmc.cli.main import COMMANDS
from lmc.config.loading import FIELDS
from tests.options.cases import POINTERS, TRIED, output

HERE = Path(__file__).parent
for file in HERE.glob("test_*.py"):
    importlib.import_module(f"tests.options.{file.stem}")


def test_every_option_and_flag_has_a_row_or_a_pointer():
    plugins.everything("objective")  # which brings their options
    names = set(FIELDS)
    for command in COMMANDS:
        own = output(command, "--help").partition("\noptions:\n")[2].partition("\n\n")[0]
        names |= {f"lmc {command} {flag}" for flag in re.findall(r"^  (--[\w-]+)", own, re.MULTILINE)}
    shown = TRIED | POINTERS.keys()
    assert sorted(names - shown) == [], "give each a row in tests/options, or name its test with shown_by"
    assert sorted(shown - names) == [], "these are neither options nor flags"


def test_every_pointer_names_a_test_that_ci_runs():
    rare, usual = re.compile(r"pytest\.mark\.(full|parity|compiled)\b"), set()
    for file in HERE.parent.rglob("test_*.py"):
        text = file.read_text(encoding="utf-8")
        if not any(rare.search(line) for line in text.splitlines() if line.startswith("pytestmark")):
            tests = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
            usual |= {test.name for test in tests if not any(rare.match(ast.unparse(x)) for x in test.decorator_list)}
    assert {name: test for name, test in POINTERS.items() if test not in usual} == {}
