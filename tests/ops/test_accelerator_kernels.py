"""Vendors' kernels against the plain forms: the TPU ones in interpret mode, and cuDNN where there is a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.config import MeshConfig, ModelConfig
from lmc.ops import accelerator_kernels, attention, experts
from lmc.ops.expert_weights import ExpertWeights
from lmc.ops.kernels import self_check
from lmc.ops.local_attention import Mask, plain
from lmc.parallel.mesh import build_mesh


@pytest.fixture
def on_cpu(monkeypatch):
    """Interpret the TPU kernels, and give cuDNN's arguments to XLA's implementation of the same JAX function."""
    monkeypatch.setitem(attention.KERNELS, "splash", partial(accelerator_kernels.splash, interpret=True))
    monkeypatch.setitem(attention.KERNELS, "cudnn", partial(accelerator_kernels.cudnn, implementation="xla"))
    monkeypatch.setitem(experts.KERNELS, "megablox", partial(accelerator_kernels.megablox, interpret=True))


def normal(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def outcome(function, *inputs):
    @jax.jit
    def run(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(normal(y.shape, dtype=y.dtype)[0])

    return [np.asarray(part, np.float32) for part in run(*inputs)]


def assert_close(found, wanted, tolerance=1e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def packed(length):
    """A row of two documents, and a row of one document and padding."""
    return np.array([1 + (np.arange(length) >= 70), np.arange(length) < length - 50], np.int32)


@pytest.mark.parametrize(
    ("kernel", "mesh", "causal", "window"),
    [
        ("splash", {"context": 2}, True, None),
        pytest.param("splash", {}, True, None, marks=pytest.mark.full),
        pytest.param("splash", {"context": 2, "tensor": 2}, True, 150, marks=pytest.mark.full),
        ("cudnn", {}, True, None),
        ("cudnn", {"context": 2, "tensor": 2}, True, 150),
        pytest.param("splash", {"context": 4, "fsdp": 2}, True, None, marks=pytest.mark.full),
        pytest.param("splash", {"context": 2}, False, None, marks=pytest.mark.full),
        pytest.param("splash", {}, False, 100, marks=pytest.mark.full),
        pytest.param("cudnn", {}, False, None, marks=pytest.mark.full),
    ],
)
def test_attention_with_segments_grouped_heads_and_unequal_sizes(on_cpu, monkeypatch, kernel, mesh, causal, window):
    monkeypatch.setattr(accelerator_kernels, "attention_obstacle", lambda *_, **__: None)  # cuDNN lacks float32
    length = 256 * mesh.get("context", 1)
    inputs = normal((2, length, 4, 20), (2, length, 2, 20), (2, length, 2, 12))
    mask = Mask(packed(length), packed(length), None, causal, window)
    wanted = outcome(partial(plain, mask=mask, scale=0.3), *inputs)
    with jax.set_mesh(build_mesh(MeshConfig(data=1, **mesh))):
        assert_close(outcome(partial(attention.attend, mask=mask, scale=0.3, kernel=kernel), *inputs), wanted)


@pytest.mark.parametrize(
    ("mesh", "gated"), [({"expert": 2, "tensor": 2}, True), pytest.param({}, False, marks=pytest.mark.full)]
)
def test_megablox_with_an_idle_expert_and_padding(on_cpu, mesh, gated):
    choices = np.random.default_rng(1).choice([0, 1, 3, 4], (2, 75, 2)).astype(np.int32)
    inputs = normal((2, 75, 24), (2, 75, 2), (4, 24, 40), (4, 24, 40), (4, 40, 24))

    def ours(x, gates, up, gate, down):
        weights = ExpertWeights(up, gate if gated else None, down)
        return experts.run_experts(x, choices, gates, weights, "silu", "megablox")

    def every_expert(x, gates, up, gate, down):
        up, gate = jnp.einsum("btd,edf->btef", x, up), jnp.einsum("btd,edf->btef", x, gate)
        hidden = jax.nn.silu(gate) * up if gated else jax.nn.silu(up)
        return jnp.einsum("btef,efd,btke,btk->btd", hidden, down, jax.nn.one_hot(choices, 4), gates)

    wanted = outcome(every_expert, *inputs)
    with jax.set_mesh(build_mesh(MeshConfig(data=1, **mesh))):
        assert_close(outcome(ours, *inputs), wanted)


LATENT_MOE = ModelConfig.model_validate(
    {"layers": 2, "heads": 4, "kv_heads": 2, "width": 128, "ffn_width": 128}
    | {"mla": {"layers": [1], "nope_size": 32, "rope_size": 16, "value_size": 32}, "moe": {"experts": 4}}
)


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["splash", "cudnn", "megablox", "blockwise", "batched", "tiled"])
def test_sound_kernels_pass_the_start_up_check_in_bfloat16(on_cpu, kernel):
    assert self_check(kernel, LATENT_MOE, "bfloat16") is None


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cudnn", "blockwise", "batched"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_kernels_match_the_plain_form_on_a_gpu(kernel, dtype):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    assert self_check(kernel, LATENT_MOE, dtype) is None
