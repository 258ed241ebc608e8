"""Rewrite the tables in docs/configuration.md and docs/reference-flags.md from the schema. Run by `make docs`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from lmc.config.aliases import ALIASES, REFUSED, spellings
from lmc.config.loading import OPTIONS

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- Everything below is written by `make docs`. -->"


def cell(text: str) -> str:
    return text.replace("|", "\\|").replace("<", "&lt;").replace("*", "\\*")


def default(value: Any) -> str:
    if value is None or value in ("", ()):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else list(value) if isinstance(value, tuple) else value}`"


def options() -> Iterator[str]:
    by_group = sorted(OPTIONS.items(), key=lambda item: first_of_group(item[0]))
    for group, members in groupby(by_group, lambda item: item[0].rpartition(".")[0]):
        yield from ("", f"### {group or 'Top level'}", "", "| Option | Default | Meaning |", "|---|---|---|")
        for name, field in members:
            kinds = (field.annotation, *get_args(field.annotation))
            choices = [f"`{value}`" for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
            meaning = cell(str(field.description)) + (f". One of {', '.join(choices)}" if choices else "")
            changeable = isinstance(field.json_schema_extra, dict) and field.json_schema_extra["changeable"]
            names = f"`{name}`{' †' if changeable else ''}" + "".join(f"<br>`--{x}`" for x in spellings(name))
            yield f"| {names} | {default(field.default)} | {meaning} |"


def first_of_group(name: str) -> int:
    group = name.rpartition(".")[0]
    return next(index for index, other in enumerate(OPTIONS) if other.rpartition(".")[0] == group)


def flags() -> Iterator[str]:
    yield from ("", "## Other spellings", "", "| Flag or key | Option |", "|---|---|")
    yield from (f"| `{alias}` | `{name}` |" for alias, name in ALIASES.items())
    yield from ("", "## Refused", "", "| Flag | Accepted value | Instead |", "|---|---|---|")
    yield from (f"| `{flag}` | {default(harmless)} | {cell(why)} |" for flag, (harmless, why) in REFUSED.items())


def pages() -> dict[Path, str]:
    tables = {DOCS / "configuration.md": options(), DOCS / "reference-flags.md": flags()}
    return {
        path: path.read_text(encoding="utf-8").partition(MARK)[0] + "\n".join([MARK, *lines, ""])
        for path, lines in tables.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
