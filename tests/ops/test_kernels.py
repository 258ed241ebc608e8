"""Choosing kernels, falling back, and lowering the whole step for devices that are not here."""

import json
import logging
import shutil
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.model import kernels
from lmc.ops import attention, cudnn_attention, experts, kernel_trials, local_attention
from lmc.ops.kernel_cases import Usage
from lmc.ops.local_attention import Mask
from lmc.parallel.compiler_flags import compiler_flags
from lmc.parallel.mesh import build_mesh
from lmc.training.plan import traced_step
from tests.modalities import tower
from tests.ops import stand_ins
from tests.parallel.layouts import trainer_on
from tests.support import MLA, MOE, tiny_config

POD = MOE | {"data.length": 512, "model.attention_dropout": 0.0, "compute.dtype": "bfloat16"}


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("lmc"), "propagate", True)
    caplog.set_level(logging.INFO, "lmc")
    return caplog


def choose(changes, mode):
    config = tiny_config(POD, {"mesh.data": 1}, changes)
    compute = kernels.choose_kernels(config, build_mesh(config.mesh), mode=mode)
    return f"{compute.attention} {compute.experts}"


@pytest.mark.parametrize("slots", [{}, {"image": 0}])
def test_encoders_get_a_kernel_for_questions_whose_media_the_data_lacks(slots):
    def chosen(changes):
        config = tiny_config(tower(), {"mesh.data": 1}, changes)
        return kernels.compare_kernels(config, build_mesh(config.mesh), Usage(2, 8, False, slots), "plan").names

    assert "encoder_attention" not in chosen({})
    assert chosen({"answers.path": "questions.json"})["encoder_attention"] == "blockwise"


@pytest.mark.parametrize(
    ("platform", "changes", "chosen", "reason"),
    [
        ("cpu", {}, "blockwise tiled", None),
        ("gpu", {}, "cudnn batched", None),
        ("gpu", {"data.packing_buffer": 8}, "cudnn-packed batched", None),
        ("gpu", {"data.packing_buffer": 8, "compute.attention": "cudnn-packed"}, "cudnn-packed batched", None),
        ("gpu", {"mesh.context": 8}, "cudnn-masked batched", "does not divide a device's 4 heads"),
        ("tpu", {}, "splash megablox", None),
        ("tpu", {"compute.attention": "plain", "compute.experts": "batched"}, "plain batched", None),
        ("tpu", {"model.attention_dropout": 0.1}, "blockwise megablox", "cannot apply attention dropout"),
        ("tpu", {"data.length": 256, "mesh.context": 2}, "blockwise megablox", "256 tokens are not a multiple of 512"),
        ("tpu", {"compute.dtype": "float16"}, "blockwise batched", "cannot compute in float16"),
        ("gpu", {"compute.dtype": "float32"}, "blockwise batched", "cannot compute in float32"),
        ("cpu", {"compute.attention": "splash"}, "blockwise tiled", "needs a TPU"),
    ],
)
def test_kernels_follow_the_platform_and_the_run_says_which_and_why(
    said, monkeypatch, platform, changes, chosen, reason
):
    stand_ins.install(monkeypatch)
    stand_ins.pretend(monkeypatch, platform)
    assert choose(changes, "plan") == chosen
    assert said.messages[-1] == "Kernels: {} attention, {} experts".format(*chosen.split())
    assert reason in said.text if reason else "Not using" not in said.text


def test_a_kernel_for_experts_that_a_model_lacks_costs_a_warning(said):
    config = tiny_config({"compute.experts": "batched"})
    kernels.choose_kernels(config, build_mesh(config.mesh), mode="plan")
    assert said.messages == [
        "Not using batched, because the model has no routed experts",
        "Kernels: blockwise attention",
    ]


def test_nothing_is_timed_on_a_cpu(monkeypatch):
    monkeypatch.delattr(kernels, "try_kernels")
    assert choose({}, "measure") == "blockwise tiled"


@pytest.mark.slow
def test_a_kernel_that_is_absent_fails_or_is_wrong_gives_way_to_a_sound_one(said, monkeypatch):
    def blind_to_segments(q, k, v, mask, scale):
        return local_attention.plain(q, k, v, Mask(mask.q_segments * 0, mask.kv_segments * 0), scale=scale)

    def without_the_keys_gradient(q, k, v, mask, scale):
        return local_attention.plain(q, jax.lax.stop_gradient(k), v, mask, scale=scale)

    def refusing_the_real_length(q, k, v, mask, scale):
        assert q.shape[1] != 48, "no plan for this graph"
        return local_attention.plain(q, k, v, mask, scale=scale)

    stand_ins.install(monkeypatch)
    stand_ins.pretend(monkeypatch, "gpu")
    monkeypatch.setattr(kernels.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setitem(attention.KERNELS, "cudnn", blind_to_segments)
    monkeypatch.setitem(attention.KERNELS, "cudnn-packed", without_the_keys_gradient)
    monkeypatch.setitem(attention.KERNELS, "cudnn-masked", refusing_the_real_length)
    monkeypatch.setitem(experts.KERNELS, "tiled", lambda x, *_: x * jnp.nan)
    assert choose({"data.length": 48}, "measure") == "blockwise batched"
    for line in (
        "cudnn, because it differs from the plain form",
        "cudnn-packed, because it differs from the plain form",
        "cudnn-masked, because it failed on a test input (AssertionError: no plan for this graph",
        "tokamax, because it is not installed",
        "tiled, because it gives numbers that are not finite",
    ):
        assert f"Not using {line}" in said.text


@pytest.mark.parametrize(("wish", "chosen"), [("auto", "batched"), ("megablox", "megablox")])
def test_a_plain_form_that_does_not_fit_overrules_no_named_kernel(said, monkeypatch, wish, chosen):
    stand_ins.pretend(monkeypatch, "tpu")
    monkeypatch.setitem(experts.KERNELS, "reference", Mock(side_effect=MemoryError("no room")))
    changes = {"data.length": 8, "compute.attention": "blockwise", "compute.experts": wish}
    assert choose(changes, "measure") == f"blockwise {chosen}"
    assert "nothing was checked (MemoryError: no room)" in said.text
    assert ("Using megablox as asked" in said.text) == (wish == chosen) != ("Not using megablox" in said.text)


@pytest.mark.parametrize(("version", "advice"), [("0.10.2", "needs JAX 0.11.1 or later"), ("0.11.2", " jax==0.11.2)")])
def test_the_advice_to_install_tokamax_leaves_jax_as_it_is(said, monkeypatch, version, advice):
    stand_ins.install(monkeypatch)
    stand_ins.pretend(monkeypatch, "gpu")
    monkeypatch.setattr(kernels.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
    assert choose({"compute.experts": "tokamax"}, "plan") == "cudnn batched" and advice in said.text


@pytest.mark.slow
def test_the_fastest_kernel_is_kept_with_the_run_and_a_resume_measures_nothing(train_tiny, tmp_path, monkeypatch):
    def timed(program, *arguments):
        seconds.append(next(clock))
        return run(program, *arguments)[0], seconds[-1]

    def chosen(*flags):
        result = train_tiny(tmp_path, *flags)
        assert result.status == 0, result.err
        record = json.loads((tmp_path / "kernels.json").read_text())
        assert f"Kernels: {record['chosen']['attention']} attention" in result.err
        return record["chosen"]["attention"]

    run, seconds, clock = kernel_trials._run, [], iter([2.0, 1.0, 1.0, 2.0])
    monkeypatch.setattr(kernel_trials, "_run", timed)
    monkeypatch.setitem(kernels.CANDIDATES, "attention", {"cpu": ("blockwise", "plain")})
    assert chosen("--optim.steps=2") == "plain" == chosen("--optim.steps=3")
    assert seconds == [2.0, 1.0]
    assert chosen("--optim.steps=4", "--mesh.fsdp=2") == "blockwise"


@pytest.mark.parametrize("training", [True, False])
def test_kernels_are_tried_under_the_flags_that_they_will_run_under(monkeypatch, training):
    def compile_noting(lowered, flags=None):
        given.append(flags)
        return compile_plainly(lowered, flags)

    config, given, compile_plainly = tiny_config({"mesh.data": 1}), [], jax.stages.Lowered.compile
    mesh = build_mesh(config.mesh)
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_noting)
    kernels.compare_kernels(config, mesh, Usage(2, 8, training), "survey")
    assert compiler_flags(mesh) and given == [compiler_flags(mesh) if training else None] * 3


@pytest.mark.slow
def test_a_choice_is_made_again_in_a_folder_that_reached_no_checkpoint(train_tiny, tmp_path, monkeypatch):
    stand_ins.install(monkeypatch)
    stand_ins.pretend(monkeypatch, "gpu")
    flags = ["--optim.steps=2", "--compute.dtype=bfloat16", "--compute.attention=cudnn-masked"]
    assert "Kernels: blockwise attention" in train_tiny(tmp_path, *flags).err
    shutil.rmtree(tmp_path / "checkpoints")
    assert "Kernels: cudnn-masked attention" in train_tiny(tmp_path, *flags, "--model.attention_dropout=0").err


def test_a_split_of_one_batch_is_scored_when_the_named_kernel_fails(command, tiny_run, monkeypatch):
    stand_ins.install(monkeypatch)
    stand_ins.pretend(monkeypatch, "gpu")
    monkeypatch.setitem(attention.KERNELS, "cudnn-packed", lambda q, *_, scale: q * jnp.nan)
    flags = ["--mesh.data=1", "--compute.dtype=bfloat16", "--compute.attention=cudnn-packed"]
    status, out, err = command("eval", tiny_run, "--json", *flags)
    assert status == 0 and "Not using cudnn-packed" in err and json.loads(out)["tokens"] == 98


def test_a_call_that_the_chosen_kernel_cannot_serve_falls_back(said):
    x, segments = jax.ShapeDtypeStruct((1, 100, 2, 8), jnp.float16), np.ones((1, 100), np.int32)
    attention._report_fallback.cache_clear()
    program = jax.make_jaxpr(lambda x: attention.attend(x, x, x, Mask(segments, segments), scale=1, kernel="splash"))(x)
    assert "pallas" not in str(program) and "cannot compute in float16" in said.text


def test_context_parallelism_gives_every_device_the_same_causal_work():
    order = attention.balanced_order(64, 4)
    assert sorted(order) == list(range(64)) and len(set(order.reshape(4, -1).sum(1))) == 1


WIDE = POD | MLA | {"model.layers": 1, "model.width": 128, "model.ffn_width": 256}


@pytest.mark.slow
def test_the_whole_step_lowers_for_tpu():
    vendors = {"compute.attention": "splash", "compute.experts": "megablox", "compute.exchange": "ragged"}
    trainer = trainer_on("expert context tensor", WIDE, vendors)
    program = traced_step(trainer).lower(lowering_platforms=("tpu",)).as_text()
    assert all(name in program for name in ("tpu_custom_call", "splash_mha_dkv", "tgmm", "ragged_all_to_all"))


@pytest.mark.slow
def test_the_whole_step_lowers_for_cuda_with_no_bias(monkeypatch):
    # Only the questions to the driver are answered here. JAX's checks of shapes and types still run.
    monkeypatch.setattr(cudnn_attention.library, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn_attention.library, "check_compute_capability", lambda _: True)
    trainer = trainer_on("data expert tensor", WIDE, {"compute.attention": "cudnn", "compute.experts": "batched"})
    program = traced_step(trainer).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmaxBackward" in program and "fmhaScaleBias" not in program
