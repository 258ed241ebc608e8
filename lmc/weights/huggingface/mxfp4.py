"""MXFP4, in which gpt-oss keeps its experts: blocks of 32 four-bit floats, each block with a power of two."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

BLOCKS, SCALES = "_blocks", "_scales"  # [experts, outputs, blocks, 16 bytes] and [experts, outputs, blocks]
BLOCK_BYTES, EXPONENT_BIAS = 16, 127
Shapes = Mapping[str, tuple[int, ...]]


def unpacked_shapes(stored: Shapes) -> dict[str, tuple[int, ...]]:
    """With each pair of blocks and scales as the one tensor, [experts, inputs, outputs], that it stands for."""
    shapes = dict(stored)
    for name in (key.removesuffix(BLOCKS) for key in stored if key.endswith(BLOCKS)):
        scales = stored.get(name + SCALES, ())
        if name not in stored and len(scales) == 3 and stored[name + BLOCKS] == (*scales, BLOCK_BYTES):
            del shapes[name + BLOCKS], shapes[name + SCALES]
            shapes[name] = (scales[0], scales[2] * 2 * BLOCK_BYTES, scales[1])
    return shapes


def unpack(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """In bfloat16, which holds these values exactly. A byte's low half comes first."""
    numbers = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs = np.stack([np.tile(numbers, 16), np.repeat(numbers, 16)], axis=1)  # by byte
    experts, outputs, count = scales.shape
    values = np.empty((experts, outputs, count * 2 * BLOCK_BYTES), ml_dtypes.bfloat16)
    for expert in range(experts):
        exponents = scales[expert, :, :, None, None].astype(np.int32) - EXPONENT_BIAS
        values[expert] = np.ldexp(pairs[blocks[expert]], exponents).reshape(outputs, -1)
    return values.swapaxes(1, 2)
