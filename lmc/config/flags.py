"""Options as the flags of a command line, and their help."""

import argparse
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from lmc import plugins
from lmc.config import megatron
from lmc.config.aliases import COMMON, REFUSED, canonical, spellings
from lmc.config.loading import FIELDS, accepts, flatten, option_named, refuse, unknown
from lmc.config.section import choices, plugin_kind
from lmc.config.unused_flags import AS_FLAGS, reference_flags
from lmc.errors import UserError

SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")


def parse_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str], options: Collection[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The parser's own arguments, and the values that `argv` gives to `options`, which join the parser as flags."""

    def fail(message: str) -> NoReturn:
        raise UserError(f"{message}. See {parser.prog} --help.")

    parser.error, parser.allow_abbrev = fail, False  # type: ignore[method-assign]
    known = {*options, *REFUSED}
    words = [_respelt(word, following, known) for word, following in zip(argv, [*argv[1:], ""], strict=False)]
    if {"-h", "--help", "--help-all"} & set(words):
        _print_help(parser, options, everything="--help-all" in words)
    named = [word[2:].partition("=")[0] for word in words if word.startswith("--")]
    given = list(dict.fromkeys(name for name in named if name in known))
    for option in given:
        parser.add_argument(f"--{option}", dest=option, nargs=_nargs(option))
    args, extra = parser.parse_known_intermixed_args(words)
    for word in extra:
        if word.startswith("--"):
            name = argv[words.index(word)][2:].partition("=")[0]
            if option_named(canonical(name).removeprefix("no_")) in FIELDS.keys() - known:
                fail(f"--{name} does not apply to this command")
            own = re.findall(r"(?m)^  --([\w.-]+)", parser.format_help())
            raise unknown(name, "--", [*options, *own])
    if extra:
        fail(f"unrecognized arguments: {' '.join(extra)}")
    for name in given:
        if name in REFUSED:
            refuse(name, getattr(args, name), "--")
    values = flatten({option: getattr(args, option) for option in given if option in FIELDS})
    return args, values | ({AS_FLAGS: flags} if (flags := reference_flags(argv)) else {})


def _nargs(option: str) -> Any:
    if option in REFUSED or accepts(option, bool):
        return "?"
    return "*" if accepts(option, tuple) else None


def _respelt(word: str, following: str, known: Collection[str]) -> str:
    """A flag as the parser spells it. A switch gets its value, or argparse would take the next file's name for that."""
    match = re.fullmatch(r"--([\w.-]+)(=.*)?", word, re.DOTALL)
    if not match:
        return word
    name, value = canonical(match[1]), match[2] or ""
    option = option_named(name) or option_named(name.removeprefix("no_"))
    is_switch = option in FIELDS and accepts(option, bool) and not value
    if option in known and option_named(name):
        return f"--{option}{'=true' if is_switch and following.lower() not in SWITCH_WORDS else value}"
    if option in known and is_switch:
        return f"--{option}=false"
    return f"--{name.replace('_', '-')}{value}"


def _print_help(parser: argparse.ArgumentParser, options: Collection[str], everything: bool) -> NoReturn:
    """With the options by section: all of them, or those that most runs need."""
    parser.usage = parser.usage or parser.format_usage().removeprefix("usage: ").strip()
    groups = {}
    for option in options:
        field, section, names = FIELDS[option], option.partition(".")[0], [option, *spellings(option)]
        if option in megatron.FLAGS:
            section, names = "Megatron's flags", [option.replace("_", "-")]
        if not everything:
            always = section in ("seed", "mesh") or option in plugins.OPTIONS or plugin_kind(field)
            names = [name for name in names if name in COMMON] or ([option] if always else [])
        if not names:
            continue
        text = f"{field.description} ({', '.join(choices(field))})" if choices(field) else str(field.description)
        if field.default is not False and field.default not in (None, "", ()):
            text += f" [{field.default}]"
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        flags, metavar = [f"--{name}" for name in names], "BOOL" if accepts(option, bool) else "X"
        groups[section].add_argument(*flags, nargs=_nargs(option), metavar=metavar, help=text.replace("%", "%%"))
    if groups and not everything:
        parser.add_argument_group(description="--help-all lists every option, by its dotted path in YAML.")
    parser.print_help()
    parser.exit()
