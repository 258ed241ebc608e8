"""Adapters on a quantised base."""

import json
import signal

import jax
import numpy as np
import pytest

import lmc
from lmc.errors import UserError
from lmc.model.parameters import bind, specs
from lmc.ops.quantized import NF4, held_as, is_quantized, quantized_shapes
from lmc.parallel.mesh import to_devices
from lmc.weights.loading import abstract_params, load_weights
from lmc.weights.opening import open_model
from tests.parallel.layouts import trainer_on
from tests.runs import STEP, checksums, metrics, signal_at
from tests.support import LLAMA, MOE, assert_close, build, random_batch, randomized, tiny_config

LORA = {"init.base": "base", "adapter.kind": "lora", "adapter.rank": 2, "adapter.targets": ["attention", "ffn"]}
NARROW = {"compute.frozen_dtype": "nf4"}


def test_the_levels_are_those_of_the_qlora_paper():
    assert len(NF4) == 16
    np.testing.assert_allclose(
        NF4[[0, 1, 6, 7, 8, 14, 15]], [-1, -0.696193, -0.09105, 0, 0.07958, 0.722957, 1], atol=1e-6
    )


@pytest.mark.parametrize(("kind", "levels"), [("nf4", NF4), ("int8", np.arange(-127, 128))])
def test_each_value_takes_the_nearest_level_of_its_block(kind, levels):
    x = np.random.default_rng(0).standard_normal((2, 2, 64, 3), np.float32) * np.float32([0, 1, 100])
    held = held_as(x.reshape(2, 128, 3), quantized_shapes((2, 128, 3), 1, kind))
    scales = np.asarray(held.scales, np.float32)[:, :, None]
    np.testing.assert_allclose(scales * levels[-1], np.abs(x).max(2, keepdims=True), rtol=2**-8)
    least = np.abs(x[..., None] - scales[..., None] * levels).min(-1)
    found = np.asarray(jax.jit(lambda held: held[...])(held)).reshape(x.shape)
    np.testing.assert_allclose(np.abs(found - x), least, atol=1e-4)


def test_an_8b_base_takes_under_a_third_of_bfloat16s_bytes():
    sizes = {"layers": 36, "width": 4096, "heads": 32, "kv_heads": 8, "ffn_width": 12288}
    model = build(tiny_config(LLAMA, {f"model.{name}": size for name, size in sizes.items()}, vocab_size=151_936))
    held = (jax.tree.leaves(abstract_params(model, None, specs(model), dtype)) for dtype in ("nf4", "bfloat16"))
    narrow, wide = (sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) for leaves in held)
    assert narrow < wide / 3


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_the_backward_pass_keeps_no_dequantised_matrix(kind):
    sizes = {"model.layers": 1, "model.width": 256, "model.ffn_width": 256, "adapter.kind": kind}
    trainer = trainer_on("", LORA, NARROW, MOE, sizes)
    state = trainer.abstract_state

    def pull_back(trainable, frozen):
        return jax.vjp(lambda own: bind(trainer.model, frozen | own)(random_batch(1))[0], trainable)[1]

    kept = jax.tree.leaves(jax.eval_shape(pull_back, state.trainable, state.frozen))
    assert 0 < max(leaf.size for leaf in kept if leaf.dtype == np.float32) < 256 * 256


def gradients(trainer, params):
    likes = trainer.abstract_state.params
    held = {
        n: held_as(params[n], x) if is_quantized(x) else jax.device_put(params[n], x.sharding) for n, x in likes.items()
    }
    with jax.set_mesh(trainer.mesh):
        found = jax.jit(trainer.gradients)(trainer.initial_state(held), to_devices(random_batch(), trainer.mesh))
    return jax.device_get((found[0], jax.jit(lambda held: {name: x[...] for name, x in held.items()})(held)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["fsdp tensor expert", pytest.param("data stage accumulate", marks=pytest.mark.full)]
)
def test_gradients_on_a_mesh_are_those_of_the_dequantised_model_on_one_device(layout):
    options = LORA | LLAMA | {"model.moe.experts": 2, "model.moe.shared_experts": 0, "compute.scan_layers": True}
    narrow = trainer_on(layout, options, NARROW)
    found, dequantized = gradients(narrow, original := randomized(narrow.model))
    assert 1e-3 < np.abs(dequantized[name := "layers.1.ffn.experts.up.kernel"] - original[name]).max() < 0.15
    assert_close(found, gradients(trainer_on("", options), dequantized)[0])


def test_only_an_adapters_base_is_quantised():
    with pytest.raises(UserError, match="nf4 needs an adapter"):
        trainer_on("", NARROW)


@pytest.mark.slow
def test_a_run_resumes_exactly_scores_generates_and_exports(train_tiny, command, tmp_path, monkeypatch):
    base, whole, cut = (tmp_path / name for name in ("base", "whole", "cut"))
    assert train_tiny(base, "--model.positions=learned").status == 0
    flags = [f"--init-from={base}", "--adapter=lora", "--compute.frozen_dtype=nf4"]
    status, _, err = train_tiny(whole, *flags)
    assert status == 0, err
    with monkeypatch.context() as patch:
        signal_at(STEP, 5, signal.SIGTERM, patch.setattr)
        assert train_tiny(cut, *flags).status == 143
    assert train_tiny(cut, *flags).status == 0
    assert checksums(cut) == checksums(whole) and metrics(cut) == metrics(whole)

    model = lmc.load_model(f"{whole}@last", {"mesh.data": 1})
    assert lmc.evaluate(model)["loss"] == pytest.approx(metrics(whole)[-1]["eval_loss"], rel=1e-5)
    name = "layers.0.ffn.up.kernel"
    assert is_quantized(model.params[name])
    model.params[name] = model.params[name][...] * 2
    assert len(lmc.generate(model, "the", max_new_tokens=3)[0].text) == 3

    status, out, err = command("merge", f"{whole}@last", f"{cut}@last", f"--out={tmp_path}/mean", "--json")
    assert status == 0, err
    assert json.loads(out)["loss"] == pytest.approx(metrics(whole)[-1]["eval_loss"], rel=1e-5)
    assert open_model(tmp_path / "mean").names == open_model(whole).names

    assert command("export", whole, tmp_path / "peft").status == 0
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["peft_type"] == "LORA"
    assert command("export", whole, tmp_path / "merged", "--merge").status == 0
    np.testing.assert_array_equal(*(load_weights(open_model(x))[1][name] for x in (tmp_path / "merged", base)))
