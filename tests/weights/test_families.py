"""The families against what transformers once computed. tests/parity asks transformers itself."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmc.errors import UserError
from lmc.weights.huggingface.counterpart import find_counterpart
from lmc.weights.huggingface.export import export
from lmc.weights.huggingface.tokenizer import tokenizer_files
from lmc.weights.opening import open_model
from tests.exports import LETTERS, edit_json, edit_tensors, loaded
from tests.parity.reference import assert_match, our_logits
from tests.recorded_families import FAMILIES, KEPT, ROW, recorded, write_model
from tests.support import assert_close

RECORDED = recorded()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_that_transformers_gave(tmp_path, family):
    write_model(RECORDED[family], tmp_path / "theirs")
    assert_match(our_logits(tmp_path / "theirs", ROW)[KEPT], np.array(RECORDED[family]["logits"]))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma3"])
def test_an_export_has_the_tensors_and_the_settings_that_came_in(tmp_path, family):
    tensors = write_model(RECORDED[family], tmp_path / "theirs")
    export(source := open_model(tmp_path / "theirs"), tmp_path / "ours")
    assert_close(load_file(tmp_path / "ours/model.safetensors"), tensors, 1e-7)
    written = json.loads((tmp_path / "ours/config.json").read_text())
    assert written["architectures"] == RECORDED[family]["config"]["architectures"]
    assert find_counterpart(open_model(tmp_path / "ours").model) == find_counterpart(source.model)


def test_experts_in_mxfp4_are_unpacked_as_they_are_read(tmp_path):
    write_model(RECORDED["gpt_oss"], folder := tmp_path / "theirs")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    name, codes = "model.layers.1.mlp.experts.gate_up_proj", np.random.default_rng(0).integers(0, 16, (4, 64, 1, 32))
    exponents = np.arange(4 * 64).reshape(4, 64, 1) % 7 - 5
    packed = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents + 127}
    packed = {key: value.astype(np.uint8) for key, value in packed.items()}
    edit_tensors(folder / "model.safetensors", lambda held: {key: held[key] for key in held if key != name} | packed)

    values = (np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8))[:, :, 0] * 2.0**exponents
    params = loaded(folder)[1]
    np.testing.assert_array_equal(params["layers.1.ffn.experts.gate.kernel"], values[:, 0::2].mT)
    np.testing.assert_array_equal(params["layers.1.ffn.experts.up.kernel"], values[:, 1::2].mT)

    edit_tensors(folder / "model.safetensors", lambda held: held | {f"{name}_scales": packed[f"{name}_scales"][:2]})
    with pytest.raises(UserError, match=rf"Missing \(1\): {name}"):
        open_model(folder)


@pytest.mark.parametrize("family", ["gpt_oss", *(pytest.param(f, marks=pytest.mark.full) for f in FAMILIES[:-1])])
@pytest.mark.slow
def test_an_adapter_trains_generates_and_leaves_for_peft(command, tmp_path, family):
    write_model(RECORDED[family], tmp_path / "base")
    (tmp_path / "text.txt").write_text("the tide came in, and the tide went out.\n" * 40)
    flags = ["--dataset=text", f"--data-path={tmp_path}/text.txt", "--tgt_len=16", "--batch-size=4", "--max_step=8"]
    flags += ["--mesh.data=1", "--adapter=lora", "--learning-rate=0.02", "--run.log_every=1"]
    status, _, err = command("train", f"--init-from={tmp_path}/base", f"--run-dir={tmp_path}/run", *flags)
    assert status == 0, err
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]
    assert losses[-1] < losses[0]
    assert export(open_model(tmp_path / "run"), tmp_path / "out").format == "peft"
    flags = ["--prompt=the tide came", "--max-new-tokens=8", "--ignore-eos", "--temperature=0", "--json"]
    status, out, err = command("generate", tmp_path / "out", *flags, "--mesh.data=1")
    assert status == 0, err
    reply = json.loads(out)["tokens"]
    row = np.array([[*LETTERS.encode("the tide came"), *reply]])
    assert our_logits(tmp_path / "run", row)[0, -9:-1].argmax(-1).tolist() == reply  # the run's own, with no cache


@pytest.mark.slow
def test_a_tokenizer_may_end_in_a_marker_that_the_model_lacks(command, tmp_path):
    write_model(RECORDED["gemma3_text"], base := tmp_path / "base")
    for name, content in tokenizer_files(LETTERS.with_tokens(["<picture>"]), None).items():
        (base / name).write_bytes(content)
    options = ["--prompt=the", "--max-new-tokens=4", "--repetition-penalty=1.5", "--mesh.data=1"]
    status, _, err = command("generate", base, *options)
    assert status == 0, err
    for text, expected in (("the tide came in", 0), ("the <picture> came in", 2)):
        (tmp_path / "text.txt").write_text(text)
        status, _, err = command("eval", base, f"--data-path={tmp_path}/text.txt", "--tgt_len=16", "--mesh.data=1")
        assert status == expected, err
    assert "token id 37, but the model has rows for only 37" in err
