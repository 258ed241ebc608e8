import dataclasses

import numpy as np
import pytest

from lmc.config import Config
from lmc.errors import UserError
from lmc.parallel.mesh import build_mesh
from lmc.weights.init_base import apply_base
from lmc.weights.init_params import initial_params
from lmc.weights.loading import abstract_params
from lmc.weights.opening import open_model
from tests.runs import checksums
from tests.support import LLAMA, assert_close, build, logits, random_batch, randomized, tiny_config

UPCYCLE = {"init.base": "dense", "init.upcycle": True, "model.moe.experts": 4, "mesh.data": 1}


@pytest.fixture
def dense(tiny_run, monkeypatch):
    """Makes a model of these options, with random weights, the base of any run."""

    def make(options):
        model = build(tiny_config(options))
        params = randomized(model)
        source = dataclasses.replace(open_model(tiny_run), name="dense", model=model.config, config=None)
        source = dataclasses.replace(source, read=lambda wanted: {name: params[name] for name in wanted})
        monkeypatch.setattr("lmc.weights.init_base.open_model", lambda name: source)
        return model, params

    return make


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ({"model.layers": 1}, {"model.moe.shared_experts": 1}),
        pytest.param(LLAMA, {"model.moe.layers": [1], "model.moe.router": "sigmoid"}, marks=pytest.mark.slow),
    ],
)
def test_an_upcycled_model_starts_with_its_bases_logits(dense, base, options):
    expected = logits(*dense(base), batch := random_batch())
    config, source = apply_base(Config().replace(UPCYCLE | options | {"mesh.expert": 2, "mesh.fsdp": 2}))
    assert apply_base(config)[0].model == config.model
    model = build(config)
    params = initial_params(config, model, source, abstract_params(model, build_mesh(config.mesh)))
    assert any(name.endswith("experts.up.kernel") for name in params)
    found = logits(model, {name: np.asarray(value) for name, value in params.items()}, batch)
    assert_close(found[batch.segments > 0], expected[batch.segments > 0])


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ({"model.moe.experts": 2}, {}, "plain MLPs"),
        ({}, {"model.moe.top_k": 1}, "top_k of 2 or more"),
        ({}, {"model.moe.normalize": False}, "moe.normalize True"),
        ({}, {"model.moe.expert_width": 8}, "moe.expert_width 24"),
        ({}, {"adapter.kind": "lora"}, "with an adapter"),
    ],
)
def test_what_would_change_the_logits_is_refused(dense, base, options, message):
    dense(base)
    with pytest.raises(UserError, match=message):
        apply_base(Config().replace(UPCYCLE | options))


@pytest.mark.full
def test_an_upcycled_run_goes_on_from_its_folder(train_tiny, command, tiny_run, tmp_path):
    status, _, err = train_tiny(tmp_path, f"--init-from={tiny_run}", "--init.upcycle", "--model.moe.experts=3")
    assert status == 0, err
    assert "params.layers.0.ffn.experts.down.bias" in checksums(tmp_path)
    assert "Resuming from step 12" in command("train", tmp_path).err
