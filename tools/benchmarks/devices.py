"""The one card that all sides use, and the memory that each takes."""

import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

from lmc.errors import UserError


def use_one_gpu() -> None:
    """Hide all but the first visible card. JAX would train on all of them, and PyTorch on one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]


def find_gpu(with_torch: bool) -> str | None:
    """The name of the card that the sides will get. Another process asks, so that this one holds none of its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_first_gpu, with_torch).result()
        except RuntimeError as error:
            raise UserError(f"the devices could not be listed: {error}") from None


def _first_gpu(with_torch: bool) -> str | None:
    use_one_gpu()

    import jax

    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None
    if with_torch:
        import torch

        if not torch.cuda.is_available():
            raise UserError("JAX finds a GPU and PyTorch none: install a CUDA build, or end with a bare --peers")
    return device.device_kind


def peak_memory() -> dict[str, float]:
    """The most that this process has held on the host and, if it uses an accelerator, in arrays there."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks: dict[str, float] = {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.cuda.is_initialized():
        peaks["device_bytes"] = torch.cuda.max_memory_allocated()
    elif jax:
        stats = jax.local_devices()[0].memory_stats() or {}
        if "peak_bytes_in_use" in stats:
            peaks["device_bytes"] = stats["peak_bytes_in_use"]
    return peaks
