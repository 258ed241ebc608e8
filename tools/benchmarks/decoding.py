"""Greedy decoding, against transformers' `generate`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import Clock, Side
from lmc.config import AdapterConfig, ModelConfig

if TYPE_CHECKING:
    from lmc.weights.source import Abstract, Source

MODEL, PROMPT_TOKENS, NEW_TOKENS = "distilbert/distilgpt2", 16, 64
# The sizes of Qwen3-0.6B, as transformers spells them.
QWEN3: dict[str, Any] = {"model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True}
# Each token is a character, so any vocabulary can be had without a download. No surrogate lies beyond this one.
FIRST_CHARACTER = 0x10000


def decode_1(bench: Bench) -> list[Row]:
    """Greedy decoding of distilgpt2: 64 new tokens after 16, for one prompt."""
    return _race(bench, rows=1)


def decode_8(bench: Bench) -> list[Row]:
    """The same for eight prompts at once."""
    return _race(bench, rows=8)


def decode_qwen3(bench: Bench) -> list[Row]:
    """The same for one prompt, with random weights of Qwen3-0.6B's shape."""
    return _race(bench, rows=1, settings=QWEN3)


def _race(bench: Bench, rows: int, settings: dict[str, Any] | None = None) -> list[Row]:
    """With the `settings` of a config.json, each side draws such a model instead of loading one."""
    ids = np.random.default_rng(0).integers(0, 50_000, (rows, PROMPT_TOKENS)).tolist()
    ours = Side("lmc", partial(_ours, ids=ids, settings=settings), keep_memory=True)
    return bench.race(ours, *bench.torch_sides(partial(_theirs, ids=ids, settings=settings)))


def _ours(clock: Clock, ids: list[list[int]], settings: dict[str, Any] | None) -> None:
    from lmc.weights.huggingface.family import read_config
    from lmc.weights.opening import open_model

    find = (
        partial(random_model, read_config(settings, "the benchmark").model) if settings else partial(open_model, MODEL)
    )
    decode_lmc(clock, find, ids, NEW_TOKENS)


def random_model(config: ModelConfig) -> "Source":
    """Stands for a saved model. Its reader is asked for the types and places in which `lmc generate` holds weights."""
    import jax

    from lmc.data.tokenizers import Vocabulary
    from lmc.weights.source import Source

    @partial(jax.jit, static_argnames=("shape", "dtype"))  # or the random bits would set the peak of memory
    def draw(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        if len(shape) == 1:  # the gain of a norm
            return jax.numpy.ones(shape, dtype)
        return config.init_std * jax.random.normal(jax.random.key(seed), shape, dtype)

    def read(wanted: "Abstract") -> dict[str, jax.Array]:
        return {
            name: jax.device_put(draw(seed, like.shape, like.dtype), like.sharding)
            for seed, (name, like) in enumerate(wanted.items())
        }

    assert config.vocab_size
    tokenizer = Vocabulary("char", range(FIRST_CHARACTER, FIRST_CHARACTER + config.vocab_size))
    return Source("random", config, AdapterConfig(), tokenizer, read, fingerprint=lambda: "random")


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


def _theirs(clock: Clock, ids: list[list[int]], settings: dict[str, Any] | None, compiled: bool) -> None:
    import torch
    import transformers

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if settings:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings), dtype=dtype
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model = model.to(device).eval()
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
