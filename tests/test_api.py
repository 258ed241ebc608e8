"""The names in `lmc.__all__` do what the commands do."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import lmc
from tests.runs import TINY, checksums
from tests.support import load_config

FIXTURES = Path(__file__).parent / "fixtures/format-1"


def test_importing_lmc_and_loading_a_config_start_nothing():
    code = "import sys, lmc; lmc.load_config('demo'); print({'jax', 'transformers', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
    assert all(callable(getattr(lmc, name)) for name in lmc.__all__)


def test_later_layers_win_in_any_spelling(tmp_path):
    config = lmc.load_config("demo", {"n_layer": 3, "run": {"dir": tmp_path}}, {"model.layers": 5})
    assert (config.model.layers, config.run.dir) == (5, str(tmp_path))
    with pytest.raises(lmc.UserError, match="Did you mean"):
        lmc.load_config({"model.layer": 5})


def test_train_evaluate_generate_and_export_agree_with_the_commands(
    command, tiny_run, tiny_text, tmp_path, monkeypatch
):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    places = {"data.path": tiny_text, "run.dir": tmp_path / "run", "mesh.data": 1}
    result = lmc.train(lmc.load_config(load_config(TINY).flat(given=True), places))
    assert checksums(tmp_path / "run") == checksums(tiny_run)

    model, flags = lmc.load_model(result.model, {"mesh.data": 1}), ("--mesh.data=1", "--json")
    assert lmc.evaluate(model) == json.loads(command("eval", tiny_run, *flags).out)
    expected = json.loads(command("generate", tiny_run, "--prompt=the", "--max-new-tokens=8", *flags).out)
    assert lmc.generate(model, "the", max_new_tokens=8) == [(expected["text"], expected["tokens"], "length")]
    assert lmc.export(model, tmp_path / "out").format == "lmc"
    assert lmc.load_model(tmp_path / "out", {"mesh.data": 1}).params.keys() == model.params.keys()


def test_an_edit_to_params_counts_in_every_function(tiny_run, tiny_text, tmp_path):
    def behaviour(model):
        scored = lmc.evaluate(model, {"data.path": tiny_text, "data.length": 16, "data.batch_size": 8}, split="valid")
        return scored["loss"], lmc.generate(model, "the", max_new_tokens=4)

    model = lmc.load_model(tiny_run, {"mesh.data": 1})
    before, saved = behaviour(model), dict(model.params)
    model.params["embed.table"] = table = np.array(saved["embed.table"])
    assert behaviour(model) == before
    table *= -np.arange(256)[:, None] / 256  # in place
    edited = behaviour(model)
    assert edited[0] != before[0] and edited[1] != before[1]
    assert behaviour(lmc.load_model(lmc.export(model, tmp_path / "out").folder, {"mesh.data": 1})) == edited

    model.params = {name: 0 * array for name, array in saved.items()}
    assert behaviour(model)[0] == pytest.approx(np.log(256))
    model.params.update(saved)
    assert behaviour(model) == before == behaviour(lmc.load_model(tiny_run, {"mesh.data": 1}))


def test_scoring_an_edited_model_compiles_nothing_again(tiny_run, caplog):
    model = lmc.load_model(tiny_run, {"mesh.data": 1})
    before = lmc.evaluate(model)["loss"]
    model.params["embed.table"] = 2 * np.array(model.params["embed.table"])
    with jax.log_compiles():
        assert lmc.evaluate(model)["loss"] != before
    assert not [message for message in caplog.messages if "_batch_sums" in message]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda params: params.pop("embed.table"), "lost embed.table"),
        (lambda params: params.update({"embed.tabel": 0}), "Did you mean embed.table"),
        (lambda params: params.update({"embed.table": 0}), r"must have \(256, 16\)"),
    ],
)
def test_an_edit_that_cannot_count_is_an_error(tiny_run, tmp_path, edit, message):
    model = lmc.load_model(tiny_run, {"mesh.data": 1})
    edit(model.params)
    for use in (lmc.evaluate, partial(lmc.generate, prompts="the"), partial(lmc.export, out=tmp_path / "out")):
        with pytest.raises(lmc.UserError, match=message):
            use(model)


def test_an_adapter_s_export_loses_no_edit_to_its_base(tmp_path):
    model = lmc.load_model(FIXTURES / "adapter", {"mesh.data": 1}, base=FIXTURES / "language")
    model.params["embed.table"] *= 0
    with pytest.raises(lmc.UserError, match="merge=True"):
        lmc.export(model, tmp_path / "out")
    merged = lmc.load_model(lmc.export(model, tmp_path / "out", merge=True).folder, {"mesh.data": 1})
    assert not merged.params["embed.table"].any()


@pytest.mark.slow
def test_a_notebook_looks_inside_a_model_changes_it_and_saves_it(command, train_tiny, tiny_text, tmp_path):
    assert train_tiny(tmp_path / "run", "--n_layer=2", "--model.moe.experts=4", "--model.moe.layers=1").status == 0
    model = lmc.load_model(tmp_path / "run", {"mesh.data": 2})
    seen = lmc.forward(model, "the cat", activations="ffn.output")
    assert model.tokenizer.decode(seen.tokens) == "the cat"
    assert seen.logits[-1].argmax() == lmc.generate(model, "the cat", max_new_tokens=1)[0].tokens[0]
    assert [x.shape for x in seen.hidden_states] == [(7, 16)] * 3 and seen.attention[1].shape == (2, 7, 7)
    np.testing.assert_allclose(np.tril(seen.attention[0]).sum(-1), 1, rtol=1e-5)
    assert list(seen.routing) == [1] and seen.routing[1].experts.shape == seen.routing[1].gates.shape == (7, 2)
    assert seen.activations["layers.0.ffn.output"].any()

    for name in ("kernel", "bias"):
        model.params[f"layers.0.ffn.down.{name}"] *= 0
    assert not lmc.forward(model, "the cat", activations="ffn.output").activations["layers.0.ffn.output"].any()
    lmc.export(model, tmp_path / "edited")
    scored = command("eval", tmp_path / "edited", f"--data-path={tiny_text}", "--split=valid", "--json")
    assert json.loads(scored.out)["loss"] == pytest.approx(lmc.evaluate(model)["loss"], rel=1e-5)
