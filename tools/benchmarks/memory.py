"""The compiler's figure for the memory of losses over a large vocabulary. Nothing is allocated."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import Row
from benchmarks.setting import Bench
from lmc.config import ComputeConfig, Config
from lmc.config.resolve import resolve

FROZEN_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIKITEXT_103_WORDS = 267_735
GPT2_TOKENS = 50_257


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


def distill_memory(bench: Bench) -> list[Row]:
    """Peak memory of a step that distils GPT-2's 12 layers into 6, on 8 rows of 1,024"""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile_distillation).result()


def _compile_distillation() -> list[Row]:
    import jax

    from lmc.model.decoder import Decoder
    from lmc.objectives import Objective
    from lmc.objectives.distill import Distill
    from lmc.parallel.mesh import build_mesh
    from lmc.training.memory import peak_bytes
    from lmc.training.plan import compiled_step
    from lmc.training.step import Trainer

    class Unchunked(Distill):
        scaled_loss = Objective.scaled_loss

        def loss(self, model: Any, hidden: Any, batch: Any, **frozen: Any) -> Any:
            logits = (own.logits(x).reshape(-1, GPT2_TOKENS) for own, x in ((model, hidden), frozen["teacher"]))
            return self.score(batch.targets.ravel(), *logits)[0] @ batch.weights.ravel(), {}

    sizes = {
        f"model.{name}": size for name, size in {"width": 768, "heads": 12, "ffn_width": 3072, "layers": 6}.items()
    }
    options = {"model.positions": "learned", "model.dropout": 0, "data.batch_size": 8, "data.length": 1024}
    options |= {"objective.name": "distill", "objective.teacher": "GPT-2", "mesh.data": 1}
    accelerator = jax.default_backend() != "cpu"
    config = Config().replace(sizes | options)
    config = resolve(config, vocab_size=GPT2_TOKENS, steps_per_epoch=None, accelerator=accelerator)
    student, teacher = (Decoder(config.model.replace({"layers": n}), compute=config.compute) for n in (6, 12))
    rows = []
    for name, kind in (("lmc", Distill), ("all logits at once", Unchunked)):
        trainer = Trainer(config, student, build_mesh(config.mesh), teacher)
        trainer.objective = kind(trainer.objective.options)
        rows.append({"side": name, "peak_gigabytes": peak_bytes(compiled_step(trainer), jax.devices()[0]) / 1e9})
    return rows


def frozen_bytes(bench: Bench) -> list[Row]:
    """Bytes that SmolLM2-135M takes on the device in each compute.frozen_dtype, and its loss on --data-path"""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_load_frozen, bench.data_path).result()


def _load_frozen(text: Path | None) -> list[Row]:
    import jax

    from lmc.batch import Batch
    from lmc.model.parameters import bind
    from lmc.weights.loading import load_weights
    from lmc.weights.opening import open_model

    source, rows = open_model(FROZEN_BASE), list[Row]()
    for dtype in ("bfloat16", "int8", "nf4"):
        model, params = load_weights(source, compute=ComputeConfig(scan_layers=True), dtype=dtype)
        size, loss = sum(array.nbytes for array in jax.tree.leaves(params)) / 1e6, None
        if text:
            ids = np.asarray(source.tokenizer.encode(text.read_text(encoding="utf-8")[:10_000]), np.int32)[None, :513]
            places = np.arange(ids.size - 1)[None]
            batch = Batch(ids[:, :-1], ids[:, 1:], None, places, np.ones_like(places))
            score = jax.jit(lambda bound, batch: bound.token_losses(bound(batch)[0], batch.targets).mean())
            loss = float(score(bind(model, params), batch))
        share = size / rows[0]["megabytes"] if rows else 1.0
        rows.append({"side": dtype, "megabytes": size, "share_of_bfloat16": share, "loss": loss})
    return rows
