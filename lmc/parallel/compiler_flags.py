"""The compiler's options for the training step, by device. One that the user has set is left to them."""

import functools
import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

log = logging.getLogger(__name__)

USER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
COMBINED_BYTES = 2**28
FLAGS: dict[str, dict[str, Any]] = {
    # Without it, both of Adam's moments are copied before they are updated in place.
    "cpu": {"xla_cpu_copy_insertion_use_region_analysis": True},
    "gpu": {
        # Products go to cuBLAS. Tuning Triton's for each shape lengthens every start, and a plan could not foresee it.
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # A layer's weights then travel in one or two collectives.
        "xla_gpu_all_gather_combine_threshold_bytes": COMBINED_BYTES,
        "xla_gpu_all_reduce_combine_threshold_bytes": COMBINED_BYTES,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": COMBINED_BYTES,
    },
    # Gathers of weights and sums over replicas overlap with the products.
    "tpu": {
        "xla_tpu_enable_async_collective_fusion": True,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        "xla_tpu_overlap_compute_collective_tc": True,
        "xla_enable_async_all_gather": True,
        "xla_tpu_enable_data_parallel_all_reduce_opt": True,
        "xla_tpu_data_parallel_opt_different_sized_ops": True,
    },
}


def compiler_flags(mesh: Mesh) -> dict[str, Any]:
    """Flags get renamed, so on an accelerator each is first tried on a trivial program."""
    device = (mesh.local_devices or mesh.devices.flat)[0]
    given = " ".join(os.environ.get(variable, "") for variable in USER_VARIABLES)
    flags = {name: value for name, value in FLAGS.get(device.platform, {}).items() if name not in given}
    if device.platform == "cpu" or _accepted(device, *flags.items()):
        return flags
    refused = [name for name, value in flags.items() if not _accepted(device, (name, value))]
    log.info("Leaving out %s, which this compiler does not know.", ", ".join(refused))
    return {name: value for name, value in flags.items() if name not in refused}


@functools.cache
def _accepted(device: Any, *flags: tuple[str, Any]) -> bool:
    x = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=NamedSharding(Mesh([device], ("data",)), PartitionSpec()))
    try:
        with jax.set_mesh(None):  # the caller's may span other devices
            jax.jit(jnp.negative).lower(x).compile(dict(flags))
    except jax.errors.JaxRuntimeError:
        return False
    return True
