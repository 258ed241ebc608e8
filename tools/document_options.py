"""Rewrite the tables in docs/configuration.md and docs/reference-flags.md from the schema. Run by `make docs`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from lmc import plugins
from lmc.config.aliases import COMMON, HARMLESS, MEGATRON, NEMO, REFUSED, spellings
from lmc.config.loading import OPTIONS
from lmc.config.megatron import FLAGS
from lmc.config.section import choices, role

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- Everything below is written by `make docs`. -->"


def cell(text: str) -> str:
    return text.replace("|", "\\|").replace("<", "&lt;").replace("*", "\\*")


def default(value: Any) -> str:
    if value is None or value in ("", ()):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else list(value) if isinstance(value, tuple) else value}`"


def meaning(field: FieldInfo) -> str:
    words = ", ".join(f"`{word}`" for word in choices(field))
    return cell(str(field.description)) + (f". One of {words}" if words else "")


def options() -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    built_in: dict[str, FieldInfo] = {}
    for objective in ("distill", "dpo"):
        own = plugins.entry("objective", objective).options
        built_in |= own.plugged_into("objective", f"With `{objective}`", fixed=True)
    for name, field in (OPTIONS | built_in).items():
        names = f"`{name}`{' †' * (role(field) == 'setting')}" + "".join(f"<br>`--{x}`" for x in spellings(name))
        rows = groups.setdefault(name.rpartition(".")[0] or "Top level", [])
        rows.append(f"| {names} | {default(field.default)} | {meaning(field)} |")
    for group, rows in groups.items():
        yield from ("", f"### {group}", "", "| Option | Default | Meaning |", "|---|---|---|", *rows)


def flags() -> Iterator[str]:
    for title, aliases in {"Ours and the GPT-2 trainer's": COMMON, "Megatron's": MEGATRON, "NeMo's": NEMO}.items():
        yield from ("", f"## {title}", "", "| Flag or key | Option |", "|---|---|")
        yield from (f"| `{alias}` | `{name}` |" for alias, name in aliases.items())
    yield from ("", "## Translated", "", "| Flag | Meaning |", "|---|---|")
    yield from (f"| `{name.replace('_', '-')}` | {meaning(field)} |" for name, field in FLAGS.items())
    yield from ("", "## Refused", "", "| Flag | Accepted values | Instead |", "|---|---|---|")
    for flag, why in REFUSED.items():
        yield f"| `{flag}` | {', '.join(map(default, HARMLESS.get(flag, ())))} | {cell(why)} |"


def pages() -> dict[Path, str]:
    tables = {DOCS / "configuration.md": options(), DOCS / "reference-flags.md": flags()}
    return {
        path: path.read_text(encoding="utf-8").partition(MARK)[0] + "\n".join([MARK, *lines, ""])
        for path, lines in tables.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
