"""Greedy decoding of distilgpt2, against transformers' `generate`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import Clock, Side

if TYPE_CHECKING:
    from lmc.weights.source import Source

MODEL, PROMPT_TOKENS, NEW_TOKENS = "distilbert/distilgpt2", 16, 64


def decode_1(bench: Bench) -> list[Row]:
    """Greedy decoding of distilgpt2: 64 new tokens after 16, for one prompt."""
    return _race(bench, rows=1)


def decode_8(bench: Bench) -> list[Row]:
    """The same for eight prompts at once."""
    return _race(bench, rows=8)


def _race(bench: Bench, rows: int) -> list[Row]:
    ids = np.random.default_rng(0).integers(0, 50_000, (rows, PROMPT_TOKENS)).tolist()
    ours = Side("lmc", partial(_ours, ids=ids), keep_memory=True)
    return bench.race(ours, *bench.torch_sides(partial(_theirs, ids=ids)))


def _ours(clock: Clock, ids: list[list[int]]) -> None:
    from lmc.weights.loading import open_model

    decode_lmc(clock, partial(open_model, MODEL), ids, NEW_TOKENS)


def decode_lmc(clock: Clock, find: Callable[[], "Source"], ids: list[list[int]], count: int) -> None:
    """`count` greedy tokens after each prompt, from the model that `find` opens, held as `lmc generate` holds it."""
    from lmc.data.prompts import Prompt
    from lmc.inference.generation import Decoding
    from lmc.inference.serving import Served

    served = Served(find(), {"mesh.data": 1})
    prompts, _ = [Prompt(row, stop_ids=[]) for row in ids], served.loaded
    clock.start()
    while True:
        clock.tick(sum(len(done.tokens) for done in served.generate(prompts, Decoding(count))))


def _theirs(clock: Clock, ids: list[list[int]], compiled: bool) -> None:
    import torch
    import transformers

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device).eval()
    model.generation_config.eos_token_id = None
    if compiled:
        model.generation_config.cache_implementation = "static"
        model.forward = torch.compile(model.forward)
    inputs = torch.tensor(ids, device=device)
    clock.start()
    while True:
        with torch.inference_mode():
            out = model.generate(
                inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=NEW_TOKENS, do_sample=False
            )
        clock.tick(out[:, PROMPT_TOKENS:].cpu().numel())
