import importlib.util
import json
import os

import jax
import pytest

from lmc.cli.main import main
from lmc.training import memory
from tests.parallel.layouts import trainer_on

TINY = "--n_layer 1 --n_head 2 --n_embd 16 --n_inner 16 --dataset text --tgt_len 16 --batch-size 16"


@pytest.fixture
def plan(capsys):
    def run(flags):
        assert main(["plan", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_gpt2_has_its_published_size_and_sixteen_bytes_a_parameter(plan):
    result = plan("gpt2-124m --devices 1")
    count = result["parameters"]
    assert count == result["active_parameters"] == result["trainable_parameters"] == 124_439_808
    assert result["flops_per_token"] == 6 * (12 * 12 * 768**2 + 50_257 * 768) + 6 * 12 * 768 * 1025
    stored = [result["bytes_per_device"][name] for name in ("weights", "gradients", "optimizer")]
    assert stored == [4 * count, 4 * count, 8 * count + 4]


def test_a_pod_sized_model_is_planned_without_data_or_weights(plan):
    before = sum(array.nbytes for array in jax.live_arrays())
    result = plan("moe-16b --devices 256")
    assert sum(array.nbytes for array in jax.live_arrays()) <= before
    assert result["parameters"] == 15_706_484_224  # DeepSeek-V2-Lite's
    assert 2.6e9 < result["active_parameters"] < 2.7e9
    assert result["mesh"] == {"data": 4, "stage": 1, "fsdp": 16, "expert": 4, "context": 1, "tensor": 1}
    assert result["bytes_per_device"]["weights"] == pytest.approx(4 * result["parameters"] / 64, rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "vocabulary"),
    [("wt103", "267,735"), ("lm1b", "793,470"), ("enwik8", "204"), ("text8", "27"), ("dense-7b", "49,152")],
)
def test_recipes_suit_their_meshes(recipe, vocabulary, capsys):
    assert main(["plan", recipe]) == 0
    assert f"vocabulary of {vocabulary}\n" in capsys.readouterr().out


@pytest.mark.slow
def test_a_step_that_does_not_fit_ends_with_status_1_and_advice(capsys, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 1000)
    assert main(f"plan {TINY} --mesh.data 2 --compile".split()) == 1
    report = capsys.readouterr().out
    for text in ("It does not fit", "--compute.remat full", "--optim.rows_per_device 4: ", "--mesh.fsdp 2"):
        assert text in report


def test_the_estimate_of_activations_falls_with_each_remedy():
    def estimate(layout):
        return memory.bytes_per_device(trainer_on(layout, {"model.layers": 4}))["activations"]

    assert estimate("remat") < estimate("matmuls") < estimate("") > estimate("tensor")
    assert estimate("") == 8 * estimate("fsdp context accumulate")


def test_the_need_is_read_from_the_tpu_compilers_refusals():
    temporaries = "the total memory required for HLO temporaries (128.00G) exceeds available HBM (15.75G)."
    assert memory.refused_bytes(temporaries) == 128 * 2**30
    assert memory.refused_bytes("Ran out of memory in memory space hbm. Used 20.5G of 15.75G hbm.") == 20.5 * 2**30
    assert memory.refused_bytes("Ran out of memory") is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--topology v5e", "such as v5e:8x8"),
        ("--topology v5e:999x999", "at most"),
        ("--topology v5e:4x4", "pip install 'jax[tpu]"),
        ("--slices 2", "needs --topology"),
        ("--devices 0", "1 or more"),
        ("--devices 4 --compile", "not allowed with"),
        ("--devices 4 --mesh.fsdp 8", "needs 8 devices"),
        ("--devices 32", "32 would"),
    ],
)
def test_mistakes_are_named(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "libtpu" else find_spec(name))
    assert main(f"plan {TINY} {flags}".split()) == 2
    assert message in capsys.readouterr().err
