"""Programs are written against these names. A line may be added to the list, but never changed or removed."""

import re
from pathlib import Path

import lmc
from lmc.cli.main import COMMANDS, main
from lmc.config.aliases import ALIASES
from lmc.config.loading import OPTIONS

LIST = Path(__file__).parent / "fixtures" / "interface.txt"


def test_the_public_names_are_those_on_the_list(capsys):
    names = {f"lmc.{name}" for name in lmc.__all__} | set(OPTIONS)
    names |= {f"{alias} = {option}" for alias, option in ALIASES.items()}
    for command in COMMANDS:
        assert main([command, "--help"]) == 0
        own = capsys.readouterr().out.partition("\noptions:\n")[2].partition("\n\n")[0]
        names |= {f"lmc {command} {flag}" for flag in re.findall(r"^  (?:-h, )?(--[\w-]+)", own, re.MULTILINE)}
    listed = set(LIST.read_text(encoding="utf-8").splitlines())
    assert sorted(listed - names) == [], "these names are gone"
    assert sorted(names - listed) == [], f"add these to {LIST.name}"
