"""What `lmc check` does: trying every kernel on the devices here, and training two models on random tokens."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from lmc.batch import Batch
from lmc.config import Config
from lmc.config.resolve import resolve
from lmc.model.accounting import describe, flops_per_token
from lmc.model.decoder import Decoder
from lmc.model.kernels import compare_kernels, training_usage
from lmc.ops.kernel_trials import Trial, summary
from lmc.parallel.mesh import build_mesh, describe_mesh, local_rows, to_devices
from lmc.parallel.peak_flops import peak_flops
from lmc.training import memory
from lmc.training.step import Trainer
from lmc.weights.init_base import initial_params

log = logging.getLogger(__name__)

WARM_STEPS, TIMED_STEPS, EXPERTS = 2, 8, 8
COMMON = {
    "model.dropout": 0.0,
    "optim.steps": WARM_STEPS + TIMED_STEPS,
    "optim.warmup_steps": 0,
    "optim.learning_rate": 3e-4,
}
SPARSE = {
    "model.positions": "rope",
    "model.norm": "rms",
    "model.activation": "silu",
    "model.gated_mlp": True,
    "model.bias": False,
    "model.moe.experts": EXPERTS,
    "model.moe.top_k": 2,
    "model.moe.shared_experts": 1,
    "model.moe.balance_loss": 0.01,
}


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_size: int
    length: int
    rows: int  # on each device
    vocabulary: int


# On an accelerator, the dense model is GPT-2's smallest.
ON_ACCELERATOR, ON_CPU = Size(12, 12, 64, 1024, 8, 50_257), Size(2, 4, 32, 128, 4, 1024)


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    mesh: str
    kernels: list[Trial]
    tokens_per_second: float | None = None
    mfu: float | None = None  # None where the device's peak is not known
    peak_bytes: int | None = None  # on one device, by the compiler's count
    problem: str | None = None


def check_devices() -> list[Workload]:
    """A dense model on replicas, and one with MoE and MLA whose experts are spread over the devices."""
    accelerator, devices = jax.default_backend() != "cpu", jax.device_count()
    size = ON_ACCELERATOR if accelerator else ON_CPU
    width = size.heads * size.head_size
    dense: dict[str, Any] = {"model.layers": size.layers, "model.heads": size.heads, "model.width": width}
    dense |= {"model.ffn_width": 4 * width, "data.length": size.length, "data.batch_size": size.rows * devices}
    latent = {"kv_rank": width // 3, "nope_size": 2 * size.head_size, "rope_size": size.head_size}
    sparse = SPARSE | {f"model.mla.{name}": value for name, value in latent.items()}
    sparse |= {"model.mla.value_size": 2 * size.head_size, "model.heads": size.heads // 2}
    sparse |= {"model.moe.expert_width": 4 * width // 3 // 8 * 8, "mesh.expert": math.gcd(devices, EXPERTS)}

    workloads = []
    for name, options in (("dense", dense), ("moe", dense | sparse)):
        config = Config().replace(COMMON | options)
        config = resolve(config, vocab_size=size.vocabulary, steps_per_epoch=None, accelerator=accelerator)
        workloads.append(_check(name, config))
    return workloads


def _check(name: str, config: Config) -> Workload:
    mesh = build_mesh(config.mesh)
    choice = compare_kernels(config, mesh, training_usage(config, mesh), "survey")
    known = name, describe(Decoder(config.model)), describe_mesh(mesh), choice.trials
    log.info("Training the %s model.", name)
    try:
        trainer = Trainer(config, Decoder(config.model, compute=config.compute.replace(choice.names)), mesh)
        rate, peak_bytes, losses = _train(trainer, mesh)
    except Exception as failure:  # Drivers and compilers raise errors of every type, and the report is for those.
        return Workload(*known, problem=summary(failure))
    peak = peak_flops(mesh.devices.flat[0], trainer.model.dtype)
    mfu = peak and rate * flops_per_token(trainer.model, config.data.length) / (peak * mesh.size)
    learned = 0 < losses[-1] < losses[0]  # a step that was not finite reports 0
    problem = None if learned else f"the loss on one batch went from {losses[0]:.3f} to {losses[-1]:.3f}"
    return Workload(*known, rate, mfu, peak_bytes, problem)


def _train(trainer: Trainer, mesh: Mesh) -> tuple[float, int, list[float]]:
    """Tokens a second, the peak memory, and each step's loss, on one batch over and over."""
    config = trainer.config
    shape = config.data.batch_size, config.data.length
    tokens, targets = np.random.default_rng(0).integers(config.model.vocab_size or 0, size=(2, *shape), dtype=np.int32)
    positions = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
    whole = Batch(tokens, targets, np.ones(shape, np.float32), positions, np.ones(shape, np.int32))
    own = local_rows(mesh, shape[0])
    batch = to_devices(jax.tree.map(lambda rows: rows[own], whole), mesh)
    state = trainer.initial_state(initial_params(config, trainer.model, None, trainer.abstract_state.params))
    with jax.set_mesh(mesh):
        step, losses, start = trainer.step.lower(state, batch).compile(), [], 0.0
        for number in range(WARM_STEPS + TIMED_STEPS):
            if number == WARM_STEPS:
                jax.block_until_ready(state)
                start = time.perf_counter()
            state, metrics = step(state, batch)
            losses.append(metrics["loss"])
        jax.block_until_ready(state)
    rate = TIMED_STEPS * math.prod(shape) / (time.perf_counter() - start)
    means = [float(total) / math.prod(shape) for total, _ in losses]
    return rate, memory.peak_bytes(step, mesh.devices.flat[0]), means
