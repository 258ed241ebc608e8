"""The `lmc` command: finds the subcommand, and turns errors into messages and exit statuses."""

import errno
import importlib
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn, TextIO

from lmc.cli.process import tune
from lmc.errors import RunError, UserError, is_out_of_memory, suggestion
from lmc.escapes import CONTROLS, spelt_out

COMMANDS = {
    "train": "Train a model, or resume its run",
    "sweep": "Train a grid of runs, or write a Slurm array that does",
    "runs": "List runs: how they differ, their status, best loss and cost",
    "inspect": "Read a run's data without training, and show what would be trained",
    "prepare": "Tokenise data ahead of time, into shards on a disk or in a bucket",
    "plan": "Count parameters, FLOPs and memory per device, without data or weights",
    "check": "Check and time the kernels on the devices here, and train two small models",
    "eval": "Score a model on held-out data",
    "harness": "Run tasks of lm-evaluation-harness on a model",
    "generate": "Continue a text, or answer as in a chat",
    "export": "Write a model as a folder for transformers or PEFT",
    "connect": "Align models, and measure the loss barrier between them",
    "study": "Train variants under several seeds, and tabulate the barriers between them",
    "merge": "Combine models into one, after aligning them",
    "plot": "Draw the curves of runs",
}
UNTUNED = ("runs", "inspect", "prepare", "plan", "plot")  # they run no model
LESS_MEMORY = {
    "train": "Try a lower --optim.rows_per_device, --compute.remat full or --mesh.fsdp. lmc plan, with the same "
    "arguments, shows what takes the memory.",
    "": "Try a smaller batch, shorter rows or more devices.",
}


class Messages(logging.Handler):
    """Writes to whatever standard error is at the time, so that a progress bar can keep its place."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        say(prefix + record.getMessage())


def say(message: str) -> None:
    """Print to standard error. A broken pipe must not end a run: Ctrl-C also kills the `tee` that reads it."""
    try:
        print(spelt_out(message), file=sys.stderr, flush=True)
    except BrokenPipeError:
        _discard(sys.stderr)
    except OSError as error:  # a full disk, or a closed terminal
        if error.errno == errno.EIO:
            _discard(sys.stderr)


def show(result: object) -> None:
    """Print a result that is meant for reading, and may name files."""
    print(spelt_out(str(result)), flush=True)


def printable(text: str) -> str:
    """A model's text, without what the output's encoding lacks or what a terminal would take for a command."""
    encoding = sys.stdout.encoding or "utf-8"
    text = CONTROLS.sub("\ufffd", text.replace("\r", "")) if sys.stdout.isatty() else text
    return text.encode(encoding, "replace").decode(encoding)


def _escape_other_messages() -> None:
    """Escape control characters in libraries' logs and warnings and in tracebacks, since they name files too."""

    class Record(logging.LogRecord):
        def getMessage(self) -> str:
            return spelt_out(super().getMessage())

    logging.setLogRecordFactory(Record)
    plain = warnings.formatwarning
    warnings.formatwarning = lambda *details, **more: spelt_out(plain(*details, **more))
    sys.excepthook = lambda kind, error, stack: say("".join(traceback.format_exception(error)).rstrip())


def _discard(stream: TextIO) -> None:
    """Python would fail again at exit, when it flushes the stream."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(argv: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    if not argv or argv[0] in ("-h", "--help", "help"):
        rows = "".join(f"  {name:10}{summary}\n" for name, summary in COMMANDS.items())
        hint = "lmc COMMAND --help lists its options. To start: lmc train demo"
        print(f"usage: lmc COMMAND [arguments]\n\n{rows}\n{hint}", file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    logger = logging.getLogger("lmc")
    logger.handlers, logger.propagate = [Messages()], False
    logger.setLevel(logging.INFO)
    try:
        if argv[0] == "--version":
            print("lmc", importlib.import_module("importlib.metadata").version("lmc"))
            return 0
        if argv[0] not in COMMANDS:
            raise UserError(f"There is no command '{argv[0]}'.{suggestion(argv[0], COMMANDS)} See lmc --help.")
        if argv[0] not in UNTUNED:
            tune()  # before the arguments are read, since plug-ins import JAX
        return int(importlib.import_module(f"lmc.cli.{argv[0]}").run(list(argv[1:])))
    except (UserError, RunError) as error:
        say(f"error: {error}")
        return error.status
    except SystemExit as stop:  # argparse, after --help
        return int(stop.code or 0)
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:200]
        say(f"error: Out of memory ({cause or 'on the host'}). {LESS_MEMORY.get(argv[0], LESS_MEMORY[''])}")
        return 1


def run(*command: str) -> NoReturn:
    """The entry point of `lmc`, `train.py` and `eval.py`."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # data and paths may hold what the locale lacks
    _escape_other_messages()
    try:
        status = main([*command, *sys.argv[1:]])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `lmc inspect ... | head`
        _discard(sys.stdout)
        status = 141
    sys.exit(status)
