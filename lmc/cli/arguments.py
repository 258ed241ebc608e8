"""Command lines that take the config's options, and their help."""

import argparse
import shutil
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from lmc import plugins
from lmc.cli.process import tune
from lmc.config import Config
from lmc.config.aliases import COMMON, canonical, spellings
from lmc.config.files import parse_saved_config, recipes
from lmc.config.loading import FIELDS, WORKED_OUT, merge, read_options, split_flags
from lmc.config.megatron import FLAGS
from lmc.config.section import choices, plugin_kind
from lmc.errors import UserError

HELP_FLAGS = ("-h", "--help", "--help-all")


def parse_run(
    argv: Sequence[str], command: str, extra: Callable[[argparse.ArgumentParser], object] | None = None
) -> tuple[Config, argparse.Namespace]:
    """The arguments of `lmc train`. `extra` adds a command's own flags."""
    parser = argparse.ArgumentParser(
        prog=f"lmc {command}",
        usage="%(prog)s [RECIPE, FILE.yaml or RUN ...] [flags]",
        description="Options come from the defaults, then files from left to right, then flags.",
    )
    parser.add_argument("files", nargs="*", metavar="RECIPE", help=f"a YAML file, a run, or: {', '.join(recipes())}")
    if extra:
        extra(parser)
    args, flags = parse_with_options(parser, argv, [*Config.model_fields, *FLAGS])
    if flags.get("run.dir") and flags.get("run.save_dir"):
        raise UserError("--run-dir names the run's folder, and --model-save-dir a place to make one: give only one.")
    return merge([*map(_options_in, args.files), flags]), args


def _options_in(name: str) -> dict[str, Any]:
    """A recipe, a file, or a run, which may lie in a bucket."""
    if "://" not in name:
        return read_options(name)
    from lmc.weights.storage import locate, reading

    file = locate(name.removesuffix("config.yaml")) / "config.yaml"
    with reading(file):
        saved = parse_saved_config(file.read_bytes(), str(file)).flat(given=True)
    return {option: saved[option] for option in saved.keys() - WORKED_OUT} | {"run.dir": str(file.parent)}


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    """The start of a parser for a command that opens one model."""
    parser = argparse.ArgumentParser(f"lmc {command}", description=description)
    parser.add_argument("model", metavar="MODEL", help="a run folder, a Hugging Face or PEFT folder, or a hub name")
    parser.add_argument("--base", metavar="PATH", help="where an adapter's base is now, if it has moved")
    return parser


def parse_with_options(
    parser: argparse.ArgumentParser, argv: Sequence[str], sections: Sequence[str] = ()
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """A command's own arguments, and the values that it was given for the options or groups that `sections` names."""
    _load_plugins(parser, argv)
    fields = {name: field for name, field in FIELDS.items() if name in sections or name.partition(".")[0] in sections}

    def fail(message: str) -> NoReturn:
        raise UserError(f"{message}. See {parser.prog} --help.")

    if any(word in HELP_FLAGS for word in argv):
        parser.print_help()
        print(_options_help(fields, everything="--help-all" in argv), end="")
        parser.exit()
    parser.error = fail  # type: ignore[method-assign]
    own = {canonical(flag[2:]): flag for flag in parser._option_string_actions if flag.startswith("--")}
    values, rest = split_flags(argv, own)
    for name in values:
        if name not in fields:
            fail(f"--{(spellings(name) or [name])[0]} does not apply to this command")
    for index, word in enumerate(rest):
        flag, equals, value = word[2:].partition("=")
        if word.startswith("--"):
            rest[index] = own[canonical(flag)] + equals + value
    return parser.parse_intermixed_args(rest), values


def _load_plugins(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """They bring options, and so come before the other flags. They import JAX, and so come after `tune`."""
    early = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    for each in (early, parser):
        each.add_argument("--plugin", action="append", default=[], metavar="MODULE", help="import this, or a FILE.py")
    sources = early.parse_known_args(argv)[0].plugin
    if sources or plugins.installed():
        tune()
    for source in sources:
        plugins.load(source)
    plugins.load_installed()


def _options_help(fields: Mapping[str, FieldInfo], everything: bool) -> str:
    """The options by section: all of them, or those that most runs need."""
    width, lines, heading = shutil.get_terminal_size((120, 0)).columns - 1, [], None
    for name, field in fields.items():
        section, short = "Megatron's flags" if name in FLAGS else name.partition(".")[0], spellings(name)
        plugged = name in plugins.OPTIONS or plugin_kind(field) is not None
        common = [flag for flag in short if flag in COMMON] or [name] * (section in ("seed", "mesh") or plugged)
        if not (flags := [name, *short] if everything else common):
            continue
        if section != heading:
            heading = section
            lines += ["", f"{section}:"]
        label = "  " + ", ".join(f"--{flag.replace('_', '-') if flag in FLAGS else flag}" for flag in flags)
        text = textwrap.wrap(_describe(field), max(width - 30, 30))
        lines += [label.ljust(30) + text.pop(0)] if len(label) < 29 else [label]
        lines += [" " * 30 + line for line in text]
    if lines and not everything:
        lines += [
            "",
            "--help-all lists every option, such as those for media, by the dotted name that is its YAML path.",
        ]
    return "".join(f"{line}\n" for line in lines)


def _describe(field: FieldInfo) -> str:
    text = str(field.description) + (f" ({', '.join(words)})" if (words := choices(field)) else "")
    return text if field.default is False or field.default in (None, "", ()) else f"{text} [{field.default}]"
