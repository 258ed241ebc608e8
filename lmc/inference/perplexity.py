"""Scoring a model on a split of its data."""

import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from lmc.batch import Batch
from lmc.config import Config
from lmc.data.opened import Data
from lmc.data.sampling import allot, spread
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, bind
from lmc.objectives import FrozenWeights, Metrics, Objective, mean, run_frozen
from lmc.objectives.next_token import NextToken
from lmc.parallel.mesh import local_rows, row_multiple, rows_for, to_devices

log = logging.getLogger(__name__)

QUIET_SECONDS = 60
NEXT_TOKEN = "next token"  # the name of its sums
UNDECODED = "targets skipped for damaged media"


class Score(NamedTuple):
    loss: float  # the objective, by default in nats per target; NaN if there are no targets
    ppl: float  # this and the bits are of the next token, whatever the objective; in pairs, of the chosen side
    bpc: float | None  # None unless tokens are characters or bytes
    bits_per_byte: float | None  # None for a sample, or if the bytes are unknown
    tokens: int  # targets scored
    whole: bool  # whether they are all of the split's
    capped: bool  # whether they are only a sample
    covers: str  # the files, or the parts of them, that the split is made of
    left_out: dict[str, int]  # what could not be scored, counted by cause
    source_losses: dict[str, float]  # of each source, if there are several
    metrics: dict[str, Any]  # the objective's own


def loss_units(loss: float, token_unit: str) -> dict[str, float]:
    """A loss with its perplexity, and with its bits per character where tokens are characters or bytes."""
    units = {"loss": loss, "ppl": math.inf if loss > 700 else math.exp(loss)}
    return units | ({"bpc": loss / math.log(2)} if token_unit in ("char", "byte") else {})


def loss_measure(score: Score, data: Data, split: str) -> str:
    """What a loss was taken on. Two losses can be compared if these are equal."""
    apart = f", {data.config.eval_stride} apart" if data.config.eval_stride else ""
    targets = f"{score.tokens} targets in rows of {data.config.eval_row_length}{apart}"
    return f"{'a sample of ' if score.capped else ''}{targets} (data {data.digest(split)[:8]})"


def eval_batch_size(config: Config, mesh: Mesh) -> int:
    """`data.eval_batch_size`, or else one microbatch."""
    return rows_for(mesh, config.data.eval_batch_size or config.microbatch_rows(row_multiple(mesh)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _batch_sums(
    model: Decoder, teacher: Decoder | None, objective: Objective, params: Params, beside: FrozenWeights, batch: Batch
) -> Metrics:
    bound = bind(model, params)
    hidden = bound(batch)[0]
    total, metrics = objective.loss(bound, hidden, batch, **run_frozen(model, teacher, params, beside, batch))
    text = batch.chosen() if objective.pairs else batch
    nats = total if type(objective) is NextToken else bound.target_losses(hidden, text).sum()
    return metrics | {"loss": (total, objective.counts(batch).sum()), NEXT_TOKEN: (nats, (text.weights > 0).sum())}


def evaluate(
    model: Decoder,
    params: Params,
    data: Data,
    split: str,
    mesh: Mesh,
    batch_size: int,
    objective: Objective,
    max_batches: int | None = None,
    stop: Callable[[], object] = lambda: False,
    teacher: Decoder | None = None,
    beside: FrozenWeights | None = None,
) -> Score:
    """Score each target of `split` once, whatever the batch size, mesh or hosts. Compiles once for each `model`.

    With `max_batches`, score a sample of every source, and estimate the loss of the whole from it. It ends early when
    `stop()` is true, which all hosts must find at the same call. `beside` has the weights of the objective's frozen
    models.
    """
    ids, rows = data.tokenizer.vocab_size, model.config.vocab_size or 0
    every = data.eval_rows(split)
    counts = allot([-(-len(numbers) // batch_size) for numbers in every.values()], max_batches)
    chosen = {name: spread(every[name], count * batch_size) for name, count in zip(every, counts, strict=True)}
    local, finished = local_rows(mesh, batch_size), True

    def started() -> Iterator[tuple[str, Metrics]]:
        nonlocal finished
        for source, numbers in chosen.items():
            for batch in data.eval_batches(split, batch_size, local, numbers):
                if stop():
                    finished = False
                    return
                # A tokenizer may end in markers that its model lacks, as a text model's may for pictures.
                if ids > rows and (highest := max(batch.tokens.max(), batch.targets.max())) >= rows:
                    raise UserError(f"The data has the token id {highest:,}, but the model has rows for only {rows:,}.")
                with jax.set_mesh(mesh):
                    metrics = _batch_sums(model, teacher, objective, params, beside or {}, to_devices(batch, mesh))
                yield source, metrics

    sums = _sums(started())
    stands_for = {source: len(every[source]) / len(chosen[source]) for source in every}
    means = {name: mean(*np.sum([x * stands_for[source] for source, x in sums[name].items()], 0)) for name in sums}
    nats, targets = sum(sums[NEXT_TOKEN].values(), np.zeros(2))
    units = loss_units(means.pop(NEXT_TOKEN, math.nan), data.tokenizer.unit)
    tokens, capped, left_out = int(targets), chosen != every or not finished, data.left_out(split)
    if data.slots(split) and finished:
        expected = sum(data.target_count(split, numbers) for numbers in chosen.values())
        left_out |= {UNDECODED: expected - tokens} if expected > tokens else {}
    size = None if capped or UNDECODED in left_out else data.target_bytes(split)
    parts = data.parts(split)
    return Score(
        loss=means.pop("loss", math.nan),
        ppl=units["ppl"],
        bpc=units.get("bpc"),
        bits_per_byte=float(nats) / math.log(2) / size if size else None,
        tokens=tokens,
        whole=not (capped or left_out) and all(part.whole for part in parts),
        capped=capped,
        covers="; ".join(part.name for part in parts),
        left_out=left_out,
        source_losses={source: mean(*x) for source, x in sums["loss"].items() if len(every) > 1 and x[1]},
        metrics=means,
    )


def _sums(batches: Iterator[tuple[str, Metrics]]) -> dict[str, dict[str, Any]]:
    """Each metric's sum and count, by source."""
    sums: dict[str, dict[str, Any]] = defaultdict(dict)
    spoke = time.monotonic()
    for (source, metrics), _ in pairwise(chain(batches, [("", {})])):  # each batch is read while the next one runs
        for name, pair in jax.device_get(metrics).items():
            sums[name][source] = sums[name].get(source, 0) + np.array(np.broadcast_arrays(*pair), np.float64)
        if time.monotonic() - spoke > QUIET_SECONDS:
            (_, targets), loss = (sum(sums[name].values(), np.zeros(2)) for name in (NEXT_TOKEN, "loss"))
            log.info("Scored %s targets so far: loss %.4f", f"{targets:,.0f}", mean(*loss))
            spoke = time.monotonic()
    return sums
