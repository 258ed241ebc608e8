"""Vendors' kernels against the plain forms: through their stand-ins, and on a GPU where there is one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.config import MeshConfig
from lmc.model.kernels import compare_kernels, training_usage
from lmc.ops import attention, experts
from lmc.ops.cudnn_attention import MAX_SEGMENTS
from lmc.ops.local_attention import Mask, plain
from lmc.ops.shapes import ExpertWeights
from lmc.parallel.mesh import build_mesh
from tests.ops import stand_ins
from tests.support import MOE, tiny_config

full = partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture
def on_cpu(monkeypatch):
    stand_ins.install(monkeypatch)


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


def awkward_rows(length):
    """Two documents; padding last; padding first; more documents than cuDNN is told of; one in two parts; one alone."""
    places = np.arange(length)
    many = 1 + places * (MAX_SEGMENTS + 3) // length
    rows = [1 + (places >= 30), places < length - 20, places >= 20, many, 1 + (places // 9 == 1), places >= 0]
    return np.array(rows, np.int32)


@pytest.mark.parametrize(
    ("kernel", "mesh", "length", "causal", "window"),
    [
        pytest.param("splash", {"context": 2}, 512, True, None, marks=pytest.mark.slow),
        full("splash", {}, 256, True, None),
        full("splash", {"context": 2, "tensor": 2}, 512, True, 150),
        full("splash", {"context": 4, "fsdp": 2}, 1024, True, None),
        full("splash", {"context": 2}, 512, False, None),
        full("splash", {}, 256, False, 100),
        full("splash", {}, 197, False, None),
        full("splash-1024", {}, 1024, True, None),
        ("cudnn", {}, 64, True, 10),
        ("cudnn", {"context": 2, "tensor": 2}, 64, True, None),
        ("cudnn", {}, 63, False, None),
        full("cudnn", {}, 63, True, 10),
        ("cudnn-packed", {"fsdp": 2}, 64, True, 10),
        full("cudnn-packed", {"context": 4}, 64, True, None),
        full("cudnn-packed", {}, 64, False, None),
        ("cudnn-masked", {"context": 2, "tensor": 2}, 64, True, 10),
        full("cudnn-masked", {}, 64, True, None),
    ],
)
def test_attention_with_segments_grouped_heads_and_unequal_sizes(
    on_cpu, monkeypatch, kernel, mesh, length, causal, window
):
    monkeypatch.setattr(attention, "obstacle", lambda *_, **__: None)  # cuDNN lacks float32
    segments = awkward_rows(length)[: 2 if kernel.startswith("splash") else None]
    inputs = normal(*((len(segments), length, *size) for size in ((4, 20), (2, 20), (2, 12))))
    mask = Mask(segments, segments, None, causal, window)

    def real(function):
        return lambda *inputs: function(*inputs, mask=mask, scale=0.3) * (segments > 0)[..., None, None]

    wanted = outcome(real(plain), *inputs)
    with jax.set_mesh(build_mesh(MeshConfig(data=1, **mesh))):
        assert_close(outcome(real(partial(attention.attend, kernel=kernel)), *inputs), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "exchange", "mesh", "gated"),
    [
        ("megablox", "gather", {"expert": 2, "tensor": 2}, True),
        full("megablox", "gather", {}, False),
        ("tokamax", "gather", {"expert": 4}, True),
        ("batched", "gather", {"expert": 2}, False),
        ("batched", "ragged", {"expert": 4, "tensor": 2}, True),
        full("tokamax", "ragged", {"expert": 2, "fsdp": 2}, False),
        full("tiled", "ragged", {"expert": 2, "context": 2}, True),
    ],
)
def test_experts_drop_no_token_however_it_is_routed(on_cpu, kernel, exchange, mesh, gated):
    """Choice 4 is padding's. Choices that all go to one device overflow its buffer, and need further rounds."""
    inputs = normal((4, 76, 24), (4, 76, 2), (4, 24, 40), (4, 24, 40), (4, 40, 24))
    grad = normal((4, 76, 24))[0]

    def ours(choices, x, gates, up, gate, down):
        weights = ExpertWeights(up, gate if gated else None, down)
        return experts.run_experts(x, choices, gates, weights, "silu", kernel, exchange)

    def every_expert(choices, x, gates, up, gate, down):
        up, gate = jnp.einsum("btd,edf->btef", x, up), jnp.einsum("btd,edf->btef", x, gate)
        hidden = jax.nn.silu(gate) * up if gated else jax.nn.silu(up)
        return jnp.einsum("btef,efd,btke,btk->btd", hidden, down, jax.nn.one_hot(choices, 4), gates)

    @partial(jax.jit, static_argnums=0)
    def with_gradients(function, choices):
        y, pull_back = jax.vjp(partial(function, choices), *inputs)
        return y, *pull_back(grad)

    for used in ([0, 1, 2, 3], [0, 1, 3, 4], [2], [0, 0, 0, 1], [4]):
        choices = np.random.default_rng(1).choice(used, (4, 76, 2)).astype(np.int32)
        wanted = jax.device_get(with_gradients(every_expert, choices))
        with jax.set_mesh(build_mesh(MeshConfig(data=1, **mesh))):
            assert_close(jax.device_get(with_gradients(ours, choices)), wanted)


LATENT_MOE = MOE | {"model.kv_heads": 2, "model.width": 128, "model.ffn_width": 128, "model.dropout": 0.0}
LATENT_MOE |= {"model.mla.layers": [1], "model.mla.nope_size": 32, "model.mla.rope_size": 16}
LATENT_MOE |= {"model.mla.value_size": 32, "data.length": 256, "data.batch_size": 4, "mesh.data": 1}


def survey(dtype):
    """The problem of each kernel that ran."""
    config = tiny_config(LATENT_MOE, {"compute.dtype": dtype})
    mesh = build_mesh(config.mesh)
    trials = compare_kernels(config, mesh, training_usage(config, mesh), "survey").trials
    return {trial.name: trial.problem for trial in trials if trial.seconds}


@pytest.mark.full
@pytest.mark.parametrize(("platform", "some"), [("gpu", {"cudnn", "batched"}), ("tpu", {"splash", "megablox"})])
def test_sound_kernels_pass_the_start_up_check_in_bfloat16(on_cpu, monkeypatch, platform, some):
    stand_ins.pretend(monkeypatch, platform)
    problems = survey("bfloat16")
    assert some <= problems.keys() and not any(problems.values())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_kernels_match_the_plain_form_on_a_gpu(dtype):
    problems = survey(dtype)
    assert {"cudnn", "cudnn-masked", "blockwise", "batched"} <= problems.keys() and not any(problems.values())
