"""A family in one file outside lmc, which imports only `lmc.extend`."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmc import plugins
from lmc.errors import UserError
from lmc.weights.huggingface.export import export
from lmc.weights.opening import open_model
from tests.exports import edit_json, in_memory, loaded
from tests.support import LLAMA, assert_close

# Llama with a clamp, and a norm on each query and key head whose gains are stored less 1. By name, it is the first.
ACME = """
from lmc.extend import LlamaLike, TensorLayout, register

LESS_ONE = (lambda theirs: theirs + 1, lambda ours: ours - 1)


@register("family", "acme")
class Acme(LlamaLike):
    architecture = "AcmeForCausalLM"
    keys = LlamaLike.keys | {"use_qk_norm": "qk_norm", "clip_qkv": "qkv_limit"}
    defaults = LlamaLike.defaults | {"use_qk_norm": True, "clip_qkv": None}
    supported = {"logit_cap": ()}
    names = LlamaLike.names | {
        "layers.#.attention.query_norm": TensorLayout("model.layers.#.self_attn.q_norm", transforms=LESS_ONE),
        "layers.#.attention.key_norm": "model.layers.#.self_attn.k_norm",
    }
"""
NORMED = LLAMA | {"model.qk_norm": True, "model.qkv_limit": 8.0}


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """The plug-in's file. The test forgets the family when it ends."""
    plugins.everything("family")
    monkeypatch.setitem(plugins.TABLES, "family", dict(plugins.TABLES["family"]))
    (tmp_path / "acme.py").write_text(ACME)
    yield str(tmp_path / "acme.py")
    sys.modules.pop("lmc_plugin_acme", None)


def test_it_exports_and_imports_with_its_own_names_and_values(acme, command, tmp_path):
    source, params = in_memory(NORMED)
    assert export(source, tmp_path / "native").format == "lmc"
    status, out, err = command("export", tmp_path / "native", tmp_path / "out", "--plugin", acme)
    assert status == 0 and "AutoModelForCausalLM" in out, err
    settings = json.loads((tmp_path / "out/config.json").read_text())
    assert (settings["model_type"], settings["use_qk_norm"]) == ("acme", True)
    stored = load_file(tmp_path / "out/model.safetensors")["model.layers.1.self_attn.q_norm.weight"]
    np.testing.assert_array_equal(stored, params["layers.1.attention.query_norm.scale"] - 1)
    assert_close(loaded(tmp_path / "out")[1], params, 1e-7)

    edit_json(tmp_path / "out/config.json", logit_cap=30)
    with pytest.raises(UserError, match="logit_cap is 30"):
        open_model(tmp_path / "out")
    del plugins.TABLES["family"]["acme"]
    with pytest.raises(UserError, match=r'model_type is "acme".*--plugin'):
        open_model(tmp_path / "out")


def test_it_takes_no_export_from_a_built_in_family(acme, tmp_path):
    plugins.load(acme)
    export(in_memory(LLAMA)[0], tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "llama"


def test_a_weight_that_it_does_not_name_is_an_error_that_says_which(acme, tmp_path):
    (tmp_path / "acme.py").write_text(ACME.replace("attention.key_norm", "attention.k_norm"))
    plugins.load(acme)
    with pytest.raises(UserError, match=r"where layers\.0\.attention\.key_norm\.scale is kept"):
        export(in_memory(NORMED)[0], tmp_path / "out")
    assert not (tmp_path / "out").exists()
