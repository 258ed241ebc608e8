"""Command lines that take the config's options."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

from lmc import plugins
from lmc.config import Config
from lmc.config.files import recipes
from lmc.config.flags import parse_flags
from lmc.config.loading import FIELDS
from lmc.config.megatron import FLAGS
from lmc.errors import UserError
from lmc.training.layering import layered, options_in


def parse_run(
    argv: Sequence[str], command: str, extra: Callable[[argparse.ArgumentParser], object] | None = None
) -> tuple[Config, argparse.Namespace]:
    """The arguments of `lmc train`. `extra` adds a command's own flags."""
    args, flags = parse_with_options(run_parser(command, extra), argv, [*Config.model_fields, *FLAGS])
    if flags.get("run.dir") and flags.get("run.save_dir"):
        raise UserError("--run-dir names the run's folder, and --model-save-dir a place to make one: give only one.")
    return layered([*map(options_in, args.files), flags]), args


def run_parser(command: str, extra: Callable[[argparse.ArgumentParser], object] | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"lmc {command}",
        usage="%(prog)s [RECIPE, FILE.yaml or RUN ...] [flags]",
        description="Options come from the defaults, then files from left to right, then flags.",
    )
    parser.add_argument("files", nargs="*", metavar="RECIPE", help=f"a YAML file, a run, or: {', '.join(recipes())}")
    if extra:
        extra(parser)
    return parser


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
    early = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)  # plug-ins bring flags
    for each in (early, parser):
        each.add_argument("--plugin", action="append", default=[], metavar="MODULE", help="import this, or a FILE.py")
    for source in early.parse_known_args(argv)[0].plugin:
        plugins.load(source)
    plugins.load_installed()
    if "objective" in sections and any(re.match(r"--((no.)?objective|help-all)", word, re.IGNORECASE) for word in argv):
        plugins.everything("objective")
    options = [name for name in FIELDS if name in sections or name.partition(".")[0] in sections]
    return parse_flags(parser, argv, options)
