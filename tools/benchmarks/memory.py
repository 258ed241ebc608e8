"""The compiler's figure for the loss's scratch memory. Nothing is allocated."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.report import Row
from benchmarks.setting import Bench
from lmc.config import Config

WIKITEXT_103_WORDS = 267_735


def loss_memory(bench: Bench) -> list[Row]:
    """Scratch memory of the loss and its gradients, at the default sizes with 267,735 words"""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile).result()


def _compile() -> list[Row]:
    import jax
    import optax

    from lmc.ops.loss import cross_entropy

    def whole(hidden: jax.Array, table: jax.Array, bias: None, targets: jax.Array, weights: jax.Array) -> jax.Array:
        return (optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets) * weights).sum()

    config, shape = Config(), jax.ShapeDtypeStruct
    tokens, width = (config.data.batch_size, config.data.length), config.model.width
    hidden, table = shape((*tokens, width), "float32"), shape((WIKITEXT_103_WORDS, width), "float32")
    rows = []
    for name, loss in (("lmc", cross_entropy), ("all logits at once", whole)):
        program = jax.jit(jax.value_and_grad(loss, (0, 1)))
        try:
            compiled = program.lower(hidden, table, None, shape(tokens, "int32"), shape(tokens, "float32")).compile()
            size = getattr(compiled.memory_analysis(), "temp_size_in_bytes") / 1e9  # noqa: B009
        except jax.errors.JaxRuntimeError:  # an accelerator's compiler refuses what would not fit
            size = None
        rows.append({"side": name, "scratch_gigabytes": size})
    return rows
