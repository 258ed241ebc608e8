"""Accelerators' kernels on a CPU: the TPU's are interpreted, and the GPU's libraries act as their documents say."""

from functools import partial

import jax
import jax.numpy as jnp

from lmc.model import kernels
from lmc.ops import attention, cudnn_attention, experts, grouped_experts
from lmc.ops.splash_attention import splash

MaskType = cudnn_attention.library.MaskType


def cudnn(q, k, v, *, scale, mask_type, mask=None, sliding_window_length=None, q_offsets=None, **extents):
    assert all(x.shape[-1] % 8 == 0 for x in (q, k, v)) and q.shape[1] % 2 == 0
    queries, keys = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    seen = jnp.ones((len(q), 1, len(queries), len(keys)), bool) if mask is None else mask
    if mask_type in (MaskType.CAUSAL, MaskType.PADDING_CAUSAL):
        seen &= keys <= queries
    if sliding_window_length:
        seen &= keys > queries - sliding_window_length
    if q_offsets is not None:
        assert k.shape == v.shape and q_offsets.shape[1] == extents["q_seqlen"].shape[1] + 1
        starts, lengths = q_offsets[:, :-1, None], extents["q_seqlen"][..., None]
        within = (starts >= 0) & (starts <= keys) & (keys < starts + lengths)
        seen &= (within[..., None] & within[:, :, None]).any(1, keepdims=True)
    elif mask_type in (MaskType.PADDING, MaskType.PADDING_CAUSAL):
        seen &= keys < extents["kv_seqlen"][:, None, None, None]
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = scale * jnp.einsum("bthk,bshk->bhts", q, k, preferred_element_type=jnp.float32)
    return jnp.einsum("bhts,bshv->bthv", jax.nn.softmax(jnp.where(seen, scores, -1e30)).astype(v.dtype), v)


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """Sizes that the two ends disagree on give NaN."""
    operands = jax.lax.all_gather(operand, axis_name)
    origins, sizes, targets = (
        jax.lax.all_to_all(x, axis_name, 0, 0, tiled=True) for x in (input_offsets, send_sizes, output_offsets)
    )
    rows = jnp.arange(len(output))
    for sender, sent in enumerate(operands):
        arrives = (rows >= targets[sender]) & (rows < targets[sender] + sizes[sender])
        part = sent.at[rows - targets[sender] + origins[sender]].get(mode="fill")
        output = jnp.where(arrives[:, None], part, output)
    return jnp.where((sizes == recv_sizes).all() & (targets + sizes <= len(output)).all(), output, jnp.nan)


def install(patch):
    patch.setattr(cudnn_attention.library, "dot_product_attention", cudnn)
    patch.setattr(cudnn_attention.library, "check_cudnn_version", lambda: 91_000)
    patch.setattr(cudnn_attention.library, "check_compute_capability", lambda _: True)
    patch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    for name, block in (("splash", 512), ("splash-1024", 1024), ("splash-2048", 2048)):
        patch.setitem(attention.KERNELS, name, partial(splash, block=block, interpret=True))
    products = {
        "megablox": partial(grouped_experts.megablox_product, interpret=True),
        "tokamax": jax.lax.ragged_dot,  # whose interface tokamax has
    }
    for name, product in products.items():
        patch.setitem(experts.KERNELS, name, partial(grouped_experts.grouped, product))


def pretend(patch, platform):
    """Give the CPU the candidates of another platform."""
    for op, by_platform in kernels.CANDIDATES.items():
        patch.setitem(kernels.CANDIDATES, op, by_platform | {"cpu": by_platform[platform]})
    for family, needed in kernels.PLATFORMS.items():
        patch.setitem(kernels.PLATFORMS, family, ("cpu",) if platform in needed else needed)
