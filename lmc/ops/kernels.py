"""Choosing the attention and expert kernels of a run."""

import logging

from jax.sharding import Mesh

from lmc.config import ComputeConfig, Config

logger = logging.getLogger(__name__)


def choose_kernels(config: Config, mesh: Mesh) -> ComputeConfig:
    """`config.compute` with each `auto` replaced by the kernel for this platform."""
    compute, on_cpu = config.compute, mesh.devices.flat[0].platform == "cpu"
    defaults = {"attention": "blockwise", "experts": "tiled" if on_cpu else "batched"}
    compute = compute.replace({name: kernel for name, kernel in defaults.items() if getattr(compute, name) == "auto"})
    logger.info("Kernels: %s attention, %s experts", compute.attention, compute.experts)
    return compute
