"""One MoE layer compiled for H100s, which need not be here: the bytes that it moves, and its scratch memory."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import lmc
from benchmarks.report import Row
from benchmarks.setting import Bench
from lmc.errors import RunError, UserError

# Each side's GPUs along mesh.expert, and its exchange. The dense twin has none.
SIDES = {
    "dense twin": (1, None),
    "one GPU": (1, "gather"),
    "expert 8, gather": (8, "gather"),
    "expert 8, ragged": (8, "ragged"),
}


def moe_layer(bench: Bench) -> list[Row]:
    """Bytes moved and scratch memory of a moe-16b layer and its gradients, compiled for H100s (extra plan-gpu)"""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _on_cpu) as pool:
        try:
            return [{"side": name} | pool.submit(figures, *side).result() for name, side in SIDES.items()]
        except UserError as error:
            raise RunError(str(error)) from None


def _on_cpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"


def figures(gpus: int, exchange: str | None) -> Row:
    from lmc.training.traffic import Program

    compiled = compile_layer(gpus, exchange)
    traffic = Program(compiled.as_text()).traffic()
    return {
        "gigabytes_moved": traffic.bytes_moved / 1e9,
        "gigabytes_in_collectives": sum(collective.bytes for collective in traffic.collectives.values()) / 1e9,
        "scratch_gigabytes": compiled.memory_analysis().temp_size_in_bytes / 1e9,
    }


def compile_layer(gpus: int, exchange: str | None) -> Any:
    """The router, routed and shared experts on the recipe's rows, with matrices in bfloat16 as the step holds them."""
    import jax
    import jax.numpy as jnp

    from lmc.config.layers import LayerSpec
    from lmc.model.context import Context
    from lmc.model.ffn.mlp import Mlp
    from lmc.model.ffn.moe import Moe
    from lmc.model.parameters import bind, specs
    from lmc.model.sublayers import LayerArgs
    from lmc.parallel.axes import batch_sharding, param_sharding
    from lmc.parallel.compiler_flags import compiler_flags
    from lmc.training.plan import UNTUNED, topology_mesh

    config = lmc.load_config("moe-16b", {"mesh.fsdp": 1, "mesh.expert": gpus})
    model, moe, mesh = config.model, config.model.moe, topology_mesh(config, f"h100:{gpus}")
    active_width = (moe.chosen + moe.shared_experts) * (moe.expert_width or 0)
    args = LayerArgs(model, LayerSpec(), config.compute.replace({"experts": "batched", "exchange": exchange or "auto"}))
    layer: Any = Moe(args) if exchange else Mlp(args, active_width, bias=False)

    def placed(spec: Any) -> Any:
        dtype = jnp.bfloat16 if spec.role == "kernel" else jnp.float32
        return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=param_sharding(mesh, spec.axes, spec.shape))

    def forward(params: Any, x: jax.Array) -> jax.Array:
        return bind(layer, params)(x, Context(jnp.ones(x.shape[:2], jnp.int32), {}))

    def with_gradients(params: Any, x: jax.Array, grad: jax.Array) -> Any:
        y, pull_back = jax.vjp(forward, params, x)
        return y, pull_back(grad)

    params = {name: placed(spec) for name, spec in specs(layer).items()}
    shape = (gpus * (config.optim.rows_per_device or 0), config.data.length, model.width)
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=batch_sharding(mesh))
    places = jax.tree.map(lambda leaf: leaf.sharding, (x, (params, x)))
    with jax.set_mesh(mesh):
        lowered = jax.jit(with_gradients, out_shardings=places).lower(params, x, x)
    return lowered.compile(compiler_flags(mesh) | UNTUNED)
