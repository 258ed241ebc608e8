"""lmc inspect: what a run would train on, without training."""

import argparse
import json
import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmc.batch import Batch
from lmc.cli.arguments import parse_run
from lmc.config import Config
from lmc.errors import UserError

if TYPE_CHECKING:
    from lmc.data.example import Span
    from lmc.data.opened import Data

log = logging.getLogger(__name__)

PICTURE = "lmc-batch.png"
OPEN, CLOSE = "⟦", "⟧"


def _flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--split", choices=["train", "valid", "test"], default="train", help="the rows to show")
    source.add_argument("--valid-set", metavar="NAME", help="show the rows of this set of data.valid instead")
    parser.add_argument("--step", type=int, default=1, metavar="N", help="show this step's batch, counting from 1")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="rows to show [3]")
    parser.add_argument("--picture", metavar="FILE.png", help=f"draw the rows there; default {PICTURE}, with media")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(argv: list[str]) -> int:
    config, args = parse_run(argv, "inspect", _flags)
    if args.rows < 0 or not 0 < args.step < 2**40:
        raise UserError("--rows must be 0 or more, and --step from 1 to 2^40.")
    from lmc.data.loader import open_data
    from lmc.data.report import read_row
    from lmc.data.sources.splits import VALID_SET
    from lmc.training.provenance import read_starts
    from lmc.weights.storage import locate, write_new

    starts = read_starts(locate(config.run.dir)) if config.run.dir and args.files else []
    if starts and not args.json:  # before the data is opened, which may no longer be there
        print("\n".join(map(_visible, _record(config, starts))))
    tokenizer, pairs = None, False
    if config.objective != Config().objective:  # This imports JAX, which plain data has no need of.
        from lmc.objectives import chosen_objective

        pairs = chosen_objective(config.objective).pairs
    if config.init.base or config.init.fork or config.objective.teacher:
        from lmc.training.dry_run import with_models

        config, tokenizer = with_models(config)
    data = open_data(config.data, config.seed, tokenizer, model=config.model, pairs=pairs)
    split = VALID_SET + args.valid_set if args.valid_set else args.split
    batch = _batch(data, split, args.step, max(1, min(args.rows, config.data.batch_size)))
    shown = [row for row, segments in enumerate(batch.segments[: args.rows]) if segments.any()]
    rows = [list(read_row(batch, row, data.tokenizer)) for row in shown]
    if picture := args.picture or (batch.media and shown and PICTURE):
        from lmc.data.drawing import draw_batch

        drawing = draw_batch(batch, shown, data.tokenizer, config.model.slot_tokens)
        try:
            if args.picture:
                Path(picture).write_bytes(drawing)
            else:
                picture = write_new({locate(PICTURE): drawing})[0].name
        except OSError as error:
            raise UserError(f"Cannot write {picture} ({error.strerror}): give another --picture.") from None
        log.info("Drew the rows in %s", picture)
    if args.json:
        result = {
            "vocab_size": data.tokenizer.vocab_size,
            "steps_per_epoch": data.steps_per_epoch,
            "splits": [report._asdict() for report in data.reports()],
            "rows": [
                [[{"text": span.text, "trained": span.trained} for span in segment] for segment in row] for row in rows
            ],
        }
        print(json.dumps(result | ({"starts": starts} if starts else {})))
        return 0
    print("\n".join(map(_visible, data.describe())))
    if data.steps_per_epoch:
        print(f"epoch: {data.steps_per_epoch:,.2f} steps of {config.data.batch_size:,} rows")
    for row, segments in zip(shown, rows, strict=True):
        counts = f"{(batch.weights[row] > 0).sum():,} targets {OPEN}marked{CLOSE}"
        padding = (batch.segments[row] == 0).sum()
        print(f"\n{split} batch {args.step}, row {row + 1}: {counts}, {padding:,} padding")
        for number, segment in enumerate(segments):
            print("  " + ("chosen:   ", "rejected: ")[number % 2] * pairs + "".join(map(_marked, segment)))
    return 0


def _record(config: Config, starts: list[dict[str, Any]]) -> Iterator[str]:
    """Where a run came from, and its first and latest starts."""
    if config.init.fork:
        yield f"forked from {config.init.fork}"
    for number in sorted({1, len(starts)}):
        start = starts[number - 1]
        commit = f" at {start['commit'][:10]}{' with changes' * start['dirty']}" if start["commit"] else ""
        code = f"lmc {start['version']}{commit}, jax {start['packages'].get('jax')}, Python {start['python']}"
        devices = f"{start['devices']} x {start['device']}"
        yield f"start {number} of {len(starts)}, from step {start['step']} at {start['time']}: {code}, {devices}"
        yield f"  {shlex.join(start['command']) if start['command'] else 'from Python'}"


def _batch(data: "Data", split: str, step: int, rows: int) -> Batch:
    if split == "train":
        with closing(data.train_batches(step - 1, range(rows))) as batches:
            return next(batches)
    size = data.config.eval_batch_size or data.config.batch_size
    number = 0
    for number, batch in enumerate(data.eval_batches(split, size, range(min(rows, size))), 1):
        if number == step:
            return batch
    raise UserError(f"--step {step} is past the end of the {split} split, which has {number:,} batches.")


def _visible(text: str) -> str:
    """Line breaks and control characters spelt out, so that data cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _marked(span: "Span") -> str:
    if not span.trained:
        return _visible(span.text)
    text = OPEN + _visible(span.text) + CLOSE
    return f"\x1b[1;32m{text}\x1b[0m" if sys.stdout.isatty() else text
