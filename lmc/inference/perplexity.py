"""Scoring a model on a split of its data."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from lmc.batch import Batch
from lmc.config import Config
from lmc.data.loader import Data
from lmc.errors import UserError
from lmc.inference.devices import rows_for
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, bind
from lmc.ops.sharded_loss import cross_entropy
from lmc.parallel.mesh import local_rows, row_multiple, to_devices

log = logging.getLogger(__name__)

QUIET_SECONDS = 60


class Score(NamedTuple):
    loss: float  # nats per target; NaN if there are no targets
    ppl: float
    bpc: float | None  # None unless tokens are characters or bytes
    bits_per_byte: float | None  # None unless the whole split was scored and its bytes are known
    tokens: int  # targets scored
    whole: bool  # whether they are all of the split's


def loss_units(loss: float, token_unit: str) -> dict[str, float]:
    """A loss with its perplexity, and with its bits per character where tokens are characters or bytes."""
    units = {"loss": loss, "ppl": math.inf if loss > 700 else math.exp(loss)}
    return units | ({"bpc": loss / math.log(2)} if token_unit in ("char", "byte") else {})


def eval_batch_size(config: Config, mesh: Mesh) -> int:
    """`data.eval_batch_size`, or else one microbatch."""
    return rows_for(mesh, config.data.eval_batch_size or config.microbatch_rows(row_multiple(mesh)))


@functools.partial(jax.jit, static_argnums=0)
def _batch_loss(model: Decoder, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    bound = bind(model, params)
    hidden = bound(batch)[0]
    return cross_entropy(hidden, *bound.head_weights(), batch.targets, batch.weights), (batch.weights > 0).sum()


def evaluate(
    model: Decoder,
    params: Params,
    data: Data,
    split: str,
    mesh: Mesh,
    batch_size: int,
    max_batches: int | None = None,
    stop: Callable[[], object] = lambda: False,
) -> Score:
    """Score each target of `split` once, whatever the batch size, mesh or hosts. Compiles once for each `model`.

    It ends early after `max_batches`, or when `stop()` is true, which all hosts must find at the same call.
    """
    if (ids := data.tokenizer.vocab_size) > (rows := model.config.vocab_size or 0):
        raise UserError(f"The tokenizer has {ids:,} tokens, but the model has rows for only {rows:,}.")
    total, tokens, whole, spoke = 0.0, 0, True, time.monotonic()
    previous = (0.0, 0)  # each batch is read while the next one runs
    for number, batch in zip(itertools.count(), data.eval_batches(split, batch_size, local_rows(mesh, batch_size))):
        if number == max_batches or stop():
            whole = False
            break
        with jax.set_mesh(mesh):
            current = _batch_loss(model, params, to_devices(batch, mesh))
        total, tokens, previous = total + float(previous[0]), tokens + int(previous[1]), current
        if tokens and time.monotonic() - spoke > QUIET_SECONDS:
            log.info("Scored %s targets so far: loss %.4f", f"{tokens:,}", total / tokens)
            spoke = time.monotonic()
    total, tokens = total + float(previous[0]), tokens + int(previous[1])

    units = loss_units(total / tokens if tokens else math.nan, data.tokenizer.unit)
    size = data.target_bytes(split) if whole else None
    bits_per_byte = total / math.log(2) / size if size else None
    return Score(units["loss"], units["ppl"], units.get("bpc"), bits_per_byte, tokens, whole)
