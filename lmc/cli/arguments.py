"""Command lines that take the config's options, and their help."""

import argparse
import shutil
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from lmc.config import Config
from lmc.config.aliases import canonical, spellings
from lmc.config.files import recipes
from lmc.config.loading import OPTIONS, merge, read_options, split_flags
from lmc.errors import UserError

HELP_FLAGS = ("-h", "--help", "--help-all")


def parse_run(
    argv: Sequence[str], command: str, extra: Callable[[argparse.ArgumentParser], object] | None = None
) -> tuple[Config, argparse.Namespace]:
    """The arguments of `lmc train`. `extra` adds a command's own flags."""
    parser = argparse.ArgumentParser(
        prog=f"lmc {command}",
        usage="%(prog)s [RECIPE or FILE.yaml ...] [flags]",
        description="Options come from the defaults, then files from left to right, then flags.",
    )
    parser.add_argument("files", nargs="*", metavar="RECIPE", help=f"A YAML file, or one of: {', '.join(recipes())}")
    if extra:
        extra(parser)
    args, flags = parse_with_options(parser, argv, sorted({name.partition(".")[0] for name in OPTIONS}))
    return merge([*map(read_options, args.files), flags]), args


def parse_with_options(
    parser: argparse.ArgumentParser, argv: Sequence[str], sections: Sequence[str] = ()
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """A command's own arguments, and the values that it was given for the options in `sections`."""

    def fail(message: str) -> NoReturn:
        raise UserError(f"{message}. See {parser.prog} --help.")

    if any(word in HELP_FLAGS for word in argv):
        parser.print_help()
        print(options_help(sections, everything="--help-all" in argv), end="")
        parser.exit()
    parser.error = fail  # type: ignore[method-assign]
    own = {canonical(flag[2:]): flag for flag in parser._option_string_actions if flag.startswith("--")}
    values, rest = split_flags(argv, own)
    for name in values:
        if name.partition(".")[0] not in sections:
            fail(f"--{(spellings(name) or [name])[0]} does not apply to this command")
    for index, word in enumerate(rest):
        flag, equals, value = word[2:].partition("=")
        if word.startswith("--"):
            rest[index] = own[canonical(flag)] + equals + value
    return parser.parse_intermixed_args(rest), values


def options_help(sections: Sequence[str], everything: bool) -> str:
    """The options by section: all of them, or those that most runs need."""
    width, lines, heading = shutil.get_terminal_size((120, 0)).columns - 1, [], None
    for name, field in OPTIONS.items():
        section, short = name.partition(".")[0], spellings(name)
        if section not in sections or not (everything or short or section in ("seed", "mesh")):
            continue
        if section != heading:
            heading = section
            lines += ["", f"{section}:"]
        flags = [name, *short] if everything or section == "mesh" else short[:1] or [name]
        label = "  " + ", ".join(f"--{flag}" for flag in flags)
        text = textwrap.wrap(describe_option(field), max(width - 30, 30))
        lines += [label.ljust(30) + text.pop(0)] if len(label) < 29 else [label]
        lines += [" " * 30 + line for line in text]
    if lines and not everything:
        lines += ["", "--help-all lists every option by its dotted name, which is also its YAML path."]
    return "".join(f"{line}\n" for line in lines)


def describe_option(field: Any) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [str(value) for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    text = field.description + (f" ({', '.join(choices)})" if choices else "")
    return text if field.default is False or field.default in (None, "", ()) else f"{text} [{field.default}]"
