"""Choosing kernels, falling back, and lowering the whole step for devices that are not here."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.ops import accelerator_kernels, attention, experts, kernels, local_attention
from lmc.ops.batched_experts import batched
from lmc.ops.expert_weights import ExpertWeights
from lmc.ops.local_attention import Mask
from lmc.training.plan import traced_step
from tests.parallel.layouts import trainer_on
from tests.support import MLA, MOE, tiny_config

POD = MOE | {"data.length": 512, "model.attention_dropout": 0.0, "compute.dtype": "bfloat16"}


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("lmc"), "propagate", True)
    caplog.set_level(logging.INFO, "lmc")
    return caplog


def choose(platform, changes, check=False):
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)]), shape={"context": 2})
    compute = kernels.choose_kernels(tiny_config(POD, changes), mesh, check=check)
    return f"{compute.attention} {compute.experts}"


@pytest.mark.parametrize(
    ("platform", "changes", "chosen", "reason"),
    [
        ("cpu", {}, "blockwise tiled", None),
        ("gpu", {}, "cudnn batched", None),
        ("tpu", {}, "splash megablox", None),
        ("tpu", {"compute.attention": "plain", "compute.experts": "batched"}, "plain batched", None),
        ("tpu", {"model.attention_dropout": 0.1}, "blockwise megablox", "cannot apply attention dropout"),
        ("tpu", {"data.length": 256}, "blockwise megablox", "256 tokens are not a multiple of 512"),
        ("tpu", {"compute.dtype": "float16"}, "blockwise batched", "cannot compute in float16"),
        ("gpu", {"compute.dtype": "float32"}, "blockwise batched", "cannot compute in float32"),
        ("cpu", {"compute.attention": "splash"}, "blockwise tiled", "needs a TPU"),
    ],
)
def test_kernels_follow_the_platform_and_the_run_says_which_and_why(said, platform, changes, chosen, reason):
    assert choose(platform, changes) == chosen
    assert said.messages[-1] == "Kernels: {} attention, {} experts".format(*chosen.split())
    assert reason in said.text if reason else len(said.messages) == 1


def test_at_start_up_a_kernel_that_fails_or_is_wrong_gives_way_to_a_sound_one(said, monkeypatch):
    def blind_to_segments(q, k, v, mask, scale):
        return local_attention.plain(q, k, v, Mask(mask.q_segments * 0, mask.kv_segments * 0), scale=scale)

    monkeypatch.setitem(attention.KERNELS, "splash", blind_to_segments)
    # megablox really cannot run here.
    assert choose("tpu", {}, check=True) == "blockwise batched"
    assert "Not using the splash kernel, because it differs from the plain form" in said.text
    assert "Not using the megablox kernel, because it failed on a test input" in said.text


def test_a_call_that_the_chosen_kernel_cannot_serve_falls_back(said):
    x, segments = jax.ShapeDtypeStruct((1, 100, 2, 8), jnp.bfloat16), np.ones((1, 100), np.int32)
    attention._report_fallback.cache_clear()
    program = jax.make_jaxpr(lambda x: attention.attend(x, x, x, Mask(segments, segments), scale=1, kernel="splash"))(x)
    assert "pallas" not in str(program) and "100 tokens are not a multiple of 128" in said.text


def test_context_parallelism_gives_every_device_the_same_causal_work():
    order = attention.balanced_order(64, 4)
    assert sorted(order) == list(range(64)) and len(set(order.reshape(4, -1).sum(1))) == 1


@pytest.mark.parametrize("experts_used", [(0, 1, 2, 3, 4, 5, 6, 7, 8), (0, 1)], ids=["even", "all on one device"])
def test_batched_experts_take_as_many_rounds_as_a_devices_load_needs(experts_used):
    rng = np.random.default_rng(0)
    choices = rng.choice(experts_used, (23, 2)).astype(np.int32)
    inputs = [rng.standard_normal(shape, np.float32) for shape in ((23, 6), (23, 2), (2, 6, 5), (2, 5, 6))]
    found, wanted = (outcome(choices, *inputs) for outcome in (IN_ROUNDS, AT_ONCE))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5 * np.abs(b).max()), found, wanted)


def with_gradients(kernel):
    def total(choices, x, gates, up, down):
        return jnp.sin(kernel(x, choices, gates, ExpertWeights(up, None, down), "silu")).sum()

    return jax.jit(jax.value_and_grad(total, (1, 2, 3, 4)))


IN_ROUNDS = with_gradients(lambda *args: experts._in_rounds(batched, 4, *args))
AT_ONCE = with_gradients(batched)
WIDE = POD | MLA | {"model.layers": 1, "model.width": 128, "model.ffn_width": 256}


def test_the_whole_step_lowers_for_tpu():
    trainer = trainer_on("expert context tensor", WIDE, {"compute.attention": "splash", "compute.experts": "megablox"})
    program = traced_step(trainer).lower(lowering_platforms=("tpu",)).as_text()
    assert all(name in program for name in ("tpu_custom_call", "splash_mha_dkv", "tgmm"))


def test_the_whole_step_lowers_for_cuda(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as library

    # Only the questions to the driver are answered here. JAX's checks of shapes and types still run.
    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(library, "check_compute_capability", lambda _: True)
    assert attention.KERNELS["cudnn"] is accelerator_kernels.cudnn
    trainer = trainer_on("data expert tensor", WIDE, {"compute.attention": "cudnn", "compute.experts": "batched"})
    program = traced_step(trainer).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in program
