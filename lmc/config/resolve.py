"""Filling in the defaults that depend on the data and the machine."""

import logging
import math
from collections.abc import Callable
from typing import Any

from lmc.config.aliases import with_spellings
from lmc.config.schema import QUANTIZED, Config
from lmc.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_STEPS, DEFAULT_WARMUP = 500_000, 2000
DEFAULT_RATES = {None: 2.5e-4, "houlsby": 1e-3, "ia3": 1e-2, "lora": 1e-3, "dora": 1e-3}
SGD_RATE = 0.1  # Its steps have the size of the gradient, and AdamW's that of the rate.


def resolve(
    config: Config,
    *,
    vocab_size: int,
    steps_per_epoch: float | None,
    accelerator: bool,
    say: Callable[[str], None] = log.info,
) -> Config:
    """The config as it is saved and run. Resolving it again changes nothing."""
    model, optim = config.model, config.optim
    steps = optim.steps or DEFAULT_STEPS
    if optim.epochs:
        if steps_per_epoch is None:
            raise UserError(with_spellings("A stream has no known length: give optim.steps instead of optim.epochs."))
        steps = max(1, math.ceil(round(optim.epochs * steps_per_epoch, 6)))
    warmup = optim.warmup_steps
    if warmup is None:
        warmup = DEFAULT_WARMUP if steps > DEFAULT_WARMUP else steps // 10
        if warmup < DEFAULT_WARMUP:
            say(f"The default warm-up is too long for {steps} steps: warming up for {warmup}.")

    default_rate = SGD_RATE if optim.name == "sgd" else DEFAULT_RATES[config.adapter.kind]
    changes: dict[str, Any] = {
        **{f"model.{name}": value for name, value in model.implied().items()},
        "model.max_positions": model.max_positions or config.data.row_length,
        "model.moe.top_k": model.moe.chosen,
        "data.length": config.data.length,
        "data.fit_length": config.data.fits_length,
        "optim.learning_rate": optim.learning_rate or default_rate,
        "optim.steps": steps,
        "optim.epochs": None,
        "optim.warmup_steps": warmup,
        "compute.dtype": config.compute.chosen_dtype(accelerator),
    }
    if config.adapter.kind and config.compute.frozen_dtype in QUANTIZED and config.compute.remat == "none":
        say("Using compute.remat matmuls, so that the backward pass keeps no dequantised weights.")
        changes["compute.remat"] = "matmuls"
    for name, modality in (("image", model.image), ("audio", model.audio)):
        changes |= {f"model.{name}.{key}": value for key, value in modality.spelt_out().items()}
    return config.replace(changes | _vocabulary(config, vocab_size, say))


def _vocabulary(config: Config, tokens: int, say: Callable[[str], None]) -> dict[str, int]:
    rows = config.model.vocab_size or tokens
    if rows >= tokens:
        return {"model.vocab_size": rows}
    if not config.init.base:
        raise UserError(
            f"model.vocab_size is {rows}, but the tokenizer has {tokens} tokens: raise it, or leave it unset."
        )
    say(f"The embedding table grows from {rows} to {tokens} rows for the added tokens.")
    grown = {"model.vocab_size": tokens}
    return grown | {"adapter.new_tokens": config.adapter.new_tokens + tokens - rows} if config.adapter.kind else grown
