"""The names in `lmc.__all__` do what the commands do."""

import json
import subprocess
import sys

import pytest

import lmc
from lmc.config.loading import split_flags
from tests.runs import TINY, checksums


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
    result = lmc.train(lmc.load_config(split_flags(TINY)[0], places))
    assert checksums(tmp_path / "run") == checksums(tiny_run)

    model, flags = lmc.load_model(result.model, {"mesh.data": 1}), ("--mesh.data=1", "--json")
    assert lmc.evaluate(model) == json.loads(command("eval", tiny_run, *flags).out)
    expected = json.loads(command("generate", tiny_run, "--prompt=the", "--max-new-tokens=8", *flags).out)
    assert lmc.generate(model, "the", max_new_tokens=8) == [(expected["text"], expected["tokens"], "length")]
    assert lmc.export(model, tmp_path / "out").format == "lmc"
    assert lmc.load_model(tmp_path / "out", {"mesh.data": 1}).params.keys() == model.params.keys()
