"""A base's generation and tokenizer settings are used, and pass through runs into exports."""

import dataclasses
import json
import shutil

import jax
import pytest

from lmc.config import Config
from lmc.data.tokenizers import BYTES, END
from lmc.errors import UserError
from lmc.inference.generation_config import DecodingRequest
from lmc.inference.sampling import Sampling
from lmc.model.adapters import is_adapter
from lmc.weights.huggingface.export import export
from lmc.weights.init_settings import first_inherited
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from lmc.weights.run_folder import write_run
from lmc.weights.source import BaseRef
from tests.exports import GPT2, edit_json, in_memory
from tests.runs import write_text
from tests.support import TINY, build, randomized, tiny_config

GENERATION = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 5}
GENERATION |= {"eos_token_id": [256, 257], "pad_token_id": 256, "num_beams": 2, "stop_strings": "###"}
TOKENIZER = {"model_max_length": 32, "truncation_side": "left", "additional_special_tokens": ["<a>"]}
TEMPLATES = [{"name": "default", "template": "{{ messages[0].content }}"}, {"name": "rag", "template": "Read this"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inherited") / "base"
    export(in_memory(GPT2, {"model.layers": 1}, tokenizer=BYTES.with_tokens([END, "<a>"]))[0], folder)
    (folder / "vocabulary.json").unlink()
    edit_json(folder / "generation_config.json", **GENERATION)
    edit_json(folder / "tokenizer_config.json", **TOKENIZER, chat_template=TEMPLATES, padding_side="left")
    edit_json(folder / "tokenizer_config.json", image_token="<a>")
    return folder


def assert_inherited(folder):
    assert json.loads((folder / "generation_config.json").read_text()).items() >= GENERATION.items()
    expected = TOKENIZER | {"padding_side": "left", "extra_special_tokens": {"image_token": "<a>"}}
    assert json.loads((folder / "tokenizer_config.json").read_text()).items() >= expected.items()
    assert (folder / "additional_chat_templates/rag.jinja").read_text() == "Read this"


def test_an_export_keeps_them_and_the_tokenizers_fingerprint(base, tmp_path):
    export(open_model(base), tmp_path / "first")
    export(open_model(tmp_path / "first"), tmp_path / "second")
    assert_inherited(tmp_path / "second")
    assert open_model(tmp_path / "second").tokenizer.fingerprint == open_model(base).tokenizer.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--adapter=lora"], ["--adapter=houlsby"]], ids=["full", "lora", "native"])
def test_they_outlast_the_base_a_restored_run_and_a_merge(base, tmp_path, command, flags):
    moved = shutil.copytree(base, tmp_path / "base")
    data = ["--dataset=text", f"--data-path={write_text(tmp_path / 'text.txt')}", "--tgt_len=16", "--batch-size=2"]
    train = ["train", f"--init-from={moved}", *data, "--max_step=1", "--mesh.data=1", *flags]
    assert command(*train, f"--run-dir={tmp_path / 'run'}").status == 0
    shutil.rmtree(moved)
    assert command(*train, f"--run.restore={tmp_path / 'run'}", f"--run-dir={tmp_path / 'next'}").status == 0
    run = open_model(tmp_path / "next")
    params = {name: value for name, value in load_weights(run)[1].items() if not run.names or name in run.names}
    write_run(tmp_path / "merged", run.config, run.tokenizer, params, run)
    status, out, _ = command("export", str(tmp_path / "merged"), str(tmp_path / "out"))
    assert status == 0 and "eos_token_id" not in out
    assert_inherited(tmp_path / "out")
    assert open_model(tmp_path / "out").stop_ids == (256, 257)


@pytest.mark.parametrize(("ends", "advised"), [([257, 256], None), (256, None), (257, "[256, 257]"), (None, "[256]")])
def test_peft_is_told_where_to_stop_only_if_the_base_stops_elsewhere(base, tmp_path, command, ends, advised):
    folder = shutil.copytree(base, tmp_path / "base")
    edit_json(folder / "generation_config.json", eos_token_id=ends)
    source = open_model(folder)
    config = Config().replace({"init.base": str(folder), "adapter.kind": "lora"})
    config = config.model_copy(update={"model": source.model})
    own = {name: value for name, value in randomized(build(config)).items() if is_adapter(name)}
    like = dataclasses.replace(source, base=BaseRef(source.name, None, source.fingerprint()))
    write_run(tmp_path / "run", config, source.tokenizer, jax.device_put(own), like)
    status, out, err = command("export", tmp_path / "run", tmp_path / "out")
    assert status == 0 and "PeftModel" in out, err
    assert f"eos_token_id={advised}" in out if advised else "eos_token_id" not in out


@pytest.mark.slow
def test_a_run_from_scratch_keeps_the_settings_of_its_tokenizer(base, tmp_path, command):
    data = ["--dataset=text", f"--data-path={write_text(tmp_path / 'text.txt')}", "--tgt_len=16", "--batch-size=2"]
    model = [f"--{name}={value}" for name, value in (TINY | GPT2).items() if name.startswith("model.")]
    train = ["train", f"--tokenizer={base}", *data, *model, "--max_step=1", "--mesh.data=1"]
    assert command(*train, f"--run-dir={tmp_path / 'run'}").status == 0
    export(open_model(tmp_path / "run"), tmp_path / "out")
    kept = open_model(tmp_path / "out").inherited
    assert (kept.tokenizer, kept.chat_templates) == (open_model(base).inherited.tokenizer, {"rag": "Read this"})
    assert "temperature" not in kept.generation


def test_a_tokenizer_brings_its_settings_from_a_run_or_the_hub(base, hub, tmp_path):
    source = open_model(base)
    commit = hub.push("someone/model", {path.name: path.read_bytes() for path in base.glob("*.json")})
    hub.push("someone/model", {})
    write_run(tmp_path / "run", tiny_config(), source.tokenizer, load_weights(source)[1], source)
    for name, revisions in ((str(tmp_path / "run"), []), ("someone/model", [f"someone/model={commit}"])):
        config = Config().replace({"data.tokenizer": name, "data.revisions": revisions, "model.max_positions": 512})
        found = first_inherited(config, None, source.tokenizer)
        assert found.tokenizer == source.inherited.tokenizer | {"model_max_length": 512}


def test_the_users_flags_win_over_the_models_settings(base, command):
    def decoding(sampling, limit=None, penalty=None):
        return DecodingRequest(limit, sampling, penalty, 0, ["!"], 8).for_model(open_model(base))

    own = decoding(Sampling())
    assert (own.sampling, own.penalties.repetition) == (Sampling(0.6, 50, 0.9, 0), 1.2)
    assert (own.max_new_tokens, own.stop) == (5, ("!", "###"))
    assert decoding(Sampling(top_k=0, top_p=0.5)).sampling == Sampling(0.6, 0, 0.5, 0)
    greedy = decoding(Sampling(0), 9, 1.0)
    assert (greedy.sampling.greedy, greedy.max_new_tokens, greedy.penalties.repetition) == (True, 9, 1)

    words = ["generate", str(base), "--prompt=a", "--json", "--ignore-eos", "--mesh.data=1"]
    _, out, err = command(*words)
    assert len(json.loads(out)["tokens"]) == 5 and "num_beams 2" in err
    _, out, err = command(*words, "--no-generation-config")
    assert len(json.loads(out)["tokens"]) == 128 and "num_beams" not in err


def test_a_wrong_setting_is_named_when_it_is_needed(base, tmp_path):
    edit_json((folder := shutil.copytree(base, tmp_path / "base")) / "generation_config.json", top_p="most")
    source = open_model(folder)
    with pytest.raises(UserError, match="wrong top_p"):
        DecodingRequest(None, Sampling(), None, 0, (), 8).for_model(source)


def test_a_longer_context_lifts_the_tokenizers_limit(base):
    inherited = open_model(base).inherited
    limits = [inherited.for_context(40, after).tokenizer["model_max_length"] for after in (16, 40, 64)]
    assert limits == [32, 32, 64]
