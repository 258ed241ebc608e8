"""What `lmc check` does: trying every kernel on the devices here, and training two models on random tokens."""

import logging
import math
import platform
import time
from functools import partial
from importlib.metadata import distributions
from typing import Any, NamedTuple

import jax
import numpy as np

from lmc.batch import Batch
from lmc.config import Config
from lmc.config.resolve import resolve
from lmc.model.accounting import describe, flops_per_token
from lmc.model.decoder import Decoder
from lmc.model.kernels import compare_kernels, training_usage
from lmc.ops.kernel_trials import summary
from lmc.parallel.mesh import build_mesh, describe_mesh, local_rows, to_devices
from lmc.parallel.peak_flops import peak_flops
from lmc.training import memory
from lmc.training.step import Trainer
from lmc.weights.init_params import initial_params

log = logging.getLogger(__name__)

PACKAGES = ("lmc", "jax", "flax", "libtpu", "tokamax", "nvidia-cudnn", "nvidia-nccl")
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


class Size(NamedTuple):
    layers: int
    heads: int
    head_size: int
    length: int
    rows: int  # on each device
    vocabulary: int


# On an accelerator, the dense model is GPT-2's smallest.
ON_ACCELERATOR, ON_CPU = Size(12, 12, 64, 1024, 8, 50_257), Size(2, 4, 32, 128, 4, 1024)


def check_devices() -> dict[str, Any]:
    """What `lmc check --json` prints. `kernels` are those that ran, and `skipped` those that are absent or refused."""
    rows, workloads = [], []
    for name, config in _configs().items():
        mesh = build_mesh(config.mesh)
        choice = compare_kernels(config, mesh, training_usage(config, mesh), "survey")
        ops = {"attention": "latent_attention"} if name == "moe" else {}
        rows += [trial._replace(op=ops.get(trial.op, trial.op))._asdict() for trial in choice.trials]
        log.info("Training the %s model.", name)
        model = Decoder(config.model, compute=config.compute.replace(choice.names))
        workload = {"name": name, "model": describe(model), "mesh": describe_mesh(mesh)}
        try:
            workloads.append(workload | _train(Trainer(config, model, mesh)))
        except Exception as failure:  # Drivers and compilers raise errors of every type, and the report is for those.
            unmeasured = dict.fromkeys(["tokens_per_second", "mfu", "peak_bytes"])
            workloads.append(workload | unmeasured | {"problem": summary(failure)})
    versions = {found.name: found.version for found in distributions() if found.name.startswith(PACKAGES)}
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "versions": {"python": platform.python_version()} | dict(sorted(versions.items())),
        "kernels": [row for row in rows if row["seconds"] is not None],
        "skipped": [{key: row[key] for key in ("op", "name", "problem")} for row in rows if row["seconds"] is None],
        "workloads": workloads,
    }


def _configs() -> dict[str, Config]:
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
    resolved = partial(resolve, vocab_size=size.vocabulary, steps_per_epoch=None, accelerator=accelerator)
    config = Config().replace(COMMON | dense)
    return {"dense": resolved(config), "moe": resolved(config.replace(sparse))}


def _train(trainer: Trainer) -> dict[str, Any]:
    """On one batch, over and over. `peak_bytes` is for one device, by the compiler's count."""
    config, mesh, device = trainer.config, trainer.mesh, trainer.mesh.devices.flat[0]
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
    peak = peak_flops(device, trainer.model.dtype)
    first, last = (float(total) / math.prod(shape) for total, _ in (losses[0], losses[-1]))
    learned = 0 < last < first  # a step that was not finite reports 0
    return {
        "tokens_per_second": rate,
        "mfu": peak and rate * flops_per_token(trainer.model, config.data.length) / (peak * mesh.size),
        "peak_bytes": memory.peak_bytes(step, device),
        "problem": None if learned else f"the loss on one batch went from {first:.3f} to {last:.3f}",
    }
