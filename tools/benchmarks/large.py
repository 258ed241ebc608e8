"""Workloads of an H100's size, which need neither data nor a network.

The sides run one after another. So each has all of the card's memory, and lmc has the settings of its own commands.
"""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.decoding import FIRST_CHARACTER, decode_lmc, random_model
from benchmarks.language import Options
from benchmarks.loops import train_lmc
from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import Clock, Side
from lmc.cli import process
from lmc.config.loading import read_options
from lmc.config.merging import merge

PROMPT_TOKENS, NEW_TOKENS = 32, 256
MODERN: Options = {
    "model.positions": "rope",
    "model.rope.pairing": "halves",
    "model.norm": "rms",
    "model.bias": False,
    "model.dropout": 0.0,
}
MOE_SMALL = MODERN | {
    "model.layers": 12,
    "model.heads": 6,
    "model.width": 768,
    "model.vocab_size": 32_768,
    "model.activation": "relu2",
    "model.tie_embeddings": False,
    "model.moe.experts": 8,
    "model.moe.top_k": 2,
    "model.moe.shared_experts": 1,
    "model.moe.expert_width": 1024,
    "model.moe.router": "sigmoid",
    "model.moe.balance_loss": 0.01,
    "data.batch_size": 128,
    "data.length": 2048,
    "optim.rows_per_device": 8,
    "optim.learning_rate": 1e-6,  # so that the routing stays as it began, however many steps a side takes
}
LLAMA_1B = MODERN | {
    "model.layers": 16,
    "model.heads": 32,
    "model.kv_heads": 8,
    "model.width": 2048,
    "model.ffn_width": 8192,
    "model.vocab_size": 128_256,
    "model.max_positions": 131_072,
    "model.rope.base": 500_000.0,
    "model.activation": "silu",
    "model.gated_mlp": True,
}
# For --reduced. Each takes the place of an option that a workload has, and none is added.
REDUCED: Options = {
    "model.layers": 2,
    "model.heads": 4,
    "model.kv_heads": 2,
    "model.width": 64,
    "model.ffn_width": 128,
    "model.vocab_size": 101,
    "model.max_positions": 512,
    "model.moe.expert_width": 32,
    "data.batch_size": 4,
    "data.length": 64,
    "optim.rows_per_device": 2,
}


def gpt2_124m(bench: Bench) -> list[Row]:
    """The gpt2-124m recipe: 512 rows of 1,024, 16 at a time"""
    options = _with_text(bench, read_options("gpt2-124m"))
    return bench.one_by_one(_trainer(bench, "lmc", options), *_twins(bench, options))


def moe_small(bench: Bench) -> list[Row]:
    """12 layers of width 768 with the top 2 of 8 experts and a shared one, and a dense twin of equal FLOPs"""
    options = _with_text(bench, MOE_SMALL)
    dense = _trainer(bench, "lmc, dense twin", dense_twin(options))
    return bench.one_by_one(_trainer(bench, "lmc", options), dense, *_twins(bench, options))


def decode_1b(bench: Bench) -> list[Row]:
    """Greedy decoding at Llama 3.2 1B's shape: 256 new tokens after 32, for one prompt"""
    model = merge([reduced(LLAMA_1B) if bench.reduced else LLAMA_1B]).model
    assert model.vocab_size
    ids = np.random.default_rng(0).integers(0, model.vocab_size, PROMPT_TOKENS).tolist()
    ours = partial(decode_lmc, find=partial(random_model, model), ids=[ids], count=NEW_TOKENS)
    theirs = partial(_decode_twin, config=model, ids=ids, count=NEW_TOKENS, device=_torch_device(bench))
    return bench.one_by_one(_ours(bench, "lmc", ours), *bench.torch_sides(theirs))


def reduced(options: Options) -> Options:
    return {name: REDUCED.get(name, value) for name, value in options.items()}


def dense_twin(options: Options) -> Options:
    """The same run, with one MLP as wide as all the experts that a token passes through."""
    moe = merge([options]).model.moe
    assert moe.expert_width
    dense = {name: value for name, value in options.items() if not name.startswith("model.moe.")}
    return dense | {"model.ffn_width": (moe.chosen + moe.shared_experts) * moe.expert_width}


def _with_text(bench: Bench, options: Options) -> Options:
    """The options at the bench's size, on a few steps of text in which all of the model's tokens are equally common."""
    if bench.reduced:
        options = reduced(options)
    config = merge([options])
    vocabulary = config.model.vocab_size
    assert vocabulary
    count = max(vocabulary, 4 * config.data.batch_size * config.data.length)
    tokens = np.random.default_rng(0).permutation(count) % vocabulary
    path = Path(tempfile.mkdtemp(dir=bench.scratch), "text.txt")
    path.write_text("".join(map(chr, FIRST_CHARACTER + tokens)), encoding="utf-8")
    return options | {"data.dataset": "text", "data.tokenizer": "char", "data.path": str(path)}


def _trainer(bench: Bench, name: str, options: Options) -> Side:
    return _ours(bench, name, partial(train_lmc, options=options, scratch=bench.scratch))


def _ours(bench: Bench, name: str, run: Callable[[Clock], None]) -> Side:
    return Side(name, partial(_as_command, run=run, scratch=bench.scratch))


def _as_command(clock: Clock, run: Callable[[Clock], None], scratch: Path) -> None:
    """`run` with the settings and the messages of lmc's commands, and with nothing compiled."""
    assert "jax" not in sys.modules, "the settings must be made before JAX is imported"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    process.tune()
    logger = logging.getLogger("lmc")  # which names the kernels that it chose
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    run(clock)


def _twins(bench: Bench, options: Options) -> list[Side]:
    return bench.torch_sides(partial(_train_twin, config=merge([options]), device=_torch_device(bench)))


def _torch_device(bench: Bench) -> str:
    return "cuda" if bench.gpu else "cpu"


def _train_twin(clock: Clock, **arguments: Any) -> None:
    from benchmarks import twin_loops

    twin_loops.train(clock, **arguments)


def _decode_twin(clock: Clock, **arguments: Any) -> None:
    from benchmarks import twin_loops

    twin_loops.decode(clock, **arguments)
