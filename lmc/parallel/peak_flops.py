"""The speed of each accelerator, against which a run's utilisation is given."""

from typing import Any

import jax.numpy as jnp

# Published dense 16-bit TFLOP/s of one JAX device, by the start of its `device_kind`; the longest match counts.
PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v4 lite": None,
    "TPU v5": 459,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7x": 1155,  # each of a chip's two cores is a device
    "NVIDIA A100": 312,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA B200": 2250,
    "NVIDIA GB200": 2500,
}


def peak_flops(device: Any, dtype: Any) -> float | None:
    """The device's peak FLOP/s, or None where that is not known, as it is not for float32."""
    kinds = [kind for kind in PEAK_TFLOPS if device.device_kind.startswith(kind)]
    peak = PEAK_TFLOPS[max(kinds, key=len)] if kinds else None
    return peak * 1e12 if peak and jnp.dtype(dtype).itemsize == 2 else None
