"""Devices that are described and not here: programs compile for them, but cannot run."""

import importlib.util
import math
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from lmc.errors import UserError, install_command

MAX_DEVICES = 2**16
CUDNN_VERSION = (9, 19)


class Card(NamedTuple):
    """What the compiler would ask of the driver."""

    kind: str
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    shared_memory: int  # of a core, in bytes
    memory: int
    bandwidth: int  # in bytes a second
    cache: int
    gigahertz: float


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 233_472, 84_978_434_048, 3_352_320_000_000, 50 << 20, 1.98),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 167_936, 85_024_112_640, 2_039_040_000_000, 40 << 20, 1.41),
}


def described_devices(topology: str, slices: int = 1) -> list[Any]:
    """`topology` is a GPU with its count, or its hosts x GPUs; or a TPU with its grid."""
    kind, _, grid = topology.partition(":")
    shape = r"[1-9]\d{0,3}(x[1-9]\d{0,2})?" if kind in CARDS else r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}"
    if not (re.fullmatch(shape, grid) and (kind in CARDS or re.fullmatch(r"(v|tpu)\d[a-z0-9]*", kind))):
        raise UserError(
            f"--topology takes {' or '.join(CARDS)} GPUs, such as h100:8 or h100:4x8 (hosts x GPUs), or a TPU type and "
            f"its grid, such as v5e:8x8 or v5p:4x4x4; got {topology}"
        )
    sizes = [int(size) for size in grid.split("x")]
    if (chips := slices * math.prod(sizes)) > MAX_DEVICES:
        raise UserError(f"That is {chips:,} chips, and a plan takes {MAX_DEVICES:,} at most")
    if kind not in CARDS:
        return _tpus(topology, slices)
    if slices > 1:
        raise UserError(f"--slices is for TPUs. For several hosts of GPUs, write {kind}:{slices}x{sizes[-1]}")
    return _gpus(CARDS[kind], math.prod(sizes[:-1]), sizes[-1])


def card_of(device: Any) -> Card | None:
    """The card that a described GPU stands for; None for any other device."""
    described = device.client.runtime_type == "compile_only_runtime"
    return next((card for card in CARDS.values() if described and card.kind == device.device_kind), None)


def answering_for(device: Any) -> AbstractContextManager[Any]:
    """While it traces cuDNN's attention, JAX asks the driver about the GPU. Answer for a described one."""
    card = card_of(device)
    if card is None:
        return nullcontext()
    return mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 10_000 * CUDNN_VERSION[0] + 100 * CUDNN_VERSION[1],
        check_compute_capability=lambda least: card.capability >= tuple(map(int, least.split("."))),
    )


def _tpus(topology: str, slices: int) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(f"--topology needs the TPU compiler, libtpu. Install it with: {install_command('tpu')}")
    # A real v4 presents its two cores as one device.
    options = {"chip_config_name": "megacore"} if topology.startswith("v4:") else {}
    try:
        return list(topologies.get_topology_desc(topology, "tpu", num_slices=slices, **options).devices)
    except RuntimeError as error:
        raise UserError(f"libtpu does not know the topology {topology}: {str(error).splitlines()[0]}") from None


def _gpus(card: Card, hosts: int, each: int) -> list[Any]:
    description = f"""
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
            core_count: {card.cores} fpus_per_core: {card.units_per_core} clock_rate_ghz: {card.gigahertz}
            device_memory_size: {card.memory} memory_bandwidth: {card.bandwidth} l2_cache_size: {card.cache}
            shared_memory_per_core: {card.shared_memory} shared_memory_per_block_optin: {card.shared_memory - 1024}
            shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
        platform_name: "CUDA" device_description_str: "{card.kind}" runtime_version {{ major: 12 minor: 9 }}
        dnn_version_info {{ major: {CUDNN_VERSION[0]} minor: {CUDNN_VERSION[1]} }}
    """
    try:
        found = topologies.get_topology_desc("gpus", "cuda", target_config=description, topology=f"1x{hosts}x{each}")
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"--topology needs JAX's compiler for GPUs, of JAX's own version ({str(error).splitlines()[0]}). "
            f"Install it with: {install_command('plan-gpu')}"
        ) from None
    return list(found.devices)
