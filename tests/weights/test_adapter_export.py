"""Adapters leave as PEFT folders, as folders of our own, or merged, and compute the same when they come back."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from lmc.config import Config, migration
from lmc.config.files import dump_config, parse_saved_config
from lmc.config.resolve import resolve
from lmc.data.tokenizers import Vocabulary
from lmc.errors import UserError
from lmc.inference.scoring_config import scoring_config
from lmc.model.decoder import Decoder
from lmc.weights.huggingface.export import export
from lmc.weights.init_base import apply_base
from lmc.weights.init_params import initial_params
from lmc.weights.loading import abstract_params
from lmc.weights.opening import open_model
from lmc.weights.source import BaseRef
from tests.exports import FAMILIES, GPT2, LETTERS, adapted, edit_json, edit_tensors, in_memory, loaded
from tests.support import LLAMA, assert_close, logits, random_batch

LORA, IA3 = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.alpha": 3}, {"adapter.kind": "ia3"}
DORA = LORA | {"adapter.kind": "dora"}
BATCH = random_batch(2)


@pytest.mark.parametrize(
    ("model", "adapter", "along", "tokens"),
    [
        (GPT2, LORA, ["final_norm", "0.attention.key.bias"], ["<a>", "<b>"]),
        (GPT2, IA3, [], []),
        (GPT2, DORA | {"adapter.targets": ("key", "down", "positions")}, [], []),
        (FAMILIES["mixtral"], LORA | {"adapter.targets": ("gate_up", "down", "router", "head")}, [], ["<a>"]),
        (FAMILIES["deepseek_v3"], LORA | {"adapter.targets": ("kv", "0.ffn.up"), "adapter.layers": (0,)}, [], []),
    ],
    ids=["lora", "ia3", "dora", "experts", "latent"],
)
def test_peft_folders_and_merged_models_compute_what_the_adapter_does(tmp_path, model, adapter, along, tokens):
    source, params = adapted(tmp_path / "base", model, adapter, along, tokens)
    expected = logits(Decoder(source.model, source.adapter), params, BATCH)
    assert export(source, tmp_path / "peft").format == "peft"
    assert_close(logits(*loaded(tmp_path / "peft"), BATCH), expected)
    assert export(open_model(tmp_path / "peft"), tmp_path / "merged", merge=True).format == "transformers"
    assert_close(logits(*loaded(tmp_path / "merged"), BATCH), expected)


def test_merging_ia3_scales_the_bias_too(tmp_path):
    source, params = adapted(tmp_path / "base", GPT2, IA3)
    for leaf, value in (("kernel", 1), ("bias", 1), ("ia3", 2)):
        params[f"layers.0.attention.value.{leaf}"][...] = value
    export(source, tmp_path / "merged", merge=True)
    found = loaded(tmp_path / "merged")[1]
    assert np.all(found["layers.0.attention.value.kernel"] + found["layers.0.attention.value.bias"] == 4)


@pytest.mark.parametrize(
    ("model", "adapter", "reason"),
    [
        (GPT2, {"adapter.kind": "houlsby", "adapter.rank": 2}, "houlsby"),
        (FAMILIES["mixtral"], DORA | {"adapter.targets": ("ffn",)}, "routed experts"),
        ({}, IA3, "sinusoidal"),
    ],
)
def test_what_peft_cannot_express_leaves_as_a_small_folder_of_ours(tmp_path, model, adapter, reason):
    source, params = adapted(tmp_path / "base", model, adapter, ["final_norm"])
    _, kind, lacking = export(source, tmp_path / "adapter")
    assert kind == "lmc" and reason in lacking[0]
    assert open_model(tmp_path / "adapter").names == source.names
    assert_close(loaded(tmp_path / "adapter")[1], params, 0)


def test_houlsby_cannot_be_merged_and_a_plain_model_has_nothing_to_merge(tmp_path):
    source, _ = adapted(tmp_path / "base", GPT2, {"adapter.kind": "houlsby"})
    with pytest.raises(UserError, match="nonlinear"):
        export(source, tmp_path / "out", merge=True)
    with pytest.raises(UserError, match="nothing to merge"):
        export(open_model(tmp_path / "base"), tmp_path / "out", merge=True)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def peft(tmp_path):
    export(adapted(tmp_path / "base", LLAMA, LORA)[0], tmp_path / "peft")
    return tmp_path / "peft"


def test_a_peft_folder_finds_its_moved_base_and_refuses_another(peft, tmp_path):
    assert json.loads((peft / "adapter_config.json").read_text())["target_modules"] == [
        f"self_attn.{letter}_proj" for letter in "koqv"
    ]
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(UserError, match="--base"):
        open_model(peft)
    assert open_model(peft, base=str(tmp_path / "moved")).adapter.lora_scale == 1.5
    export(in_memory(LLAMA, seed=5)[0], tmp_path / "base")
    with pytest.raises(UserError, match="its weights differ"):
        open_model(peft)
    with pytest.raises(UserError, match="itself an adapter"):
        open_model(peft, base=str(peft))


def test_an_adapter_never_replaces_its_base(peft, tmp_path):
    for merge in (False, True):
        with pytest.raises(UserError, match="is the adapter's base"):
            export(open_model(peft), tmp_path / "base", merge=merge, overwrite=True)


def test_a_peft_folder_comes_back_onto_a_run_with_adjacent_pairs_and_refuses_another_run(tmp_path, monkeypatch):
    model = LLAMA | {"model.rope.pairing": "adjacent", "model.head_size": 6}
    source, params = adapted(tmp_path / "unused", model, LORA)
    run = replace(in_memory(model)[0], name="run@7", step=7)
    export(replace(source, base=BaseRef(run.name, run.step, run.fingerprint())), tmp_path / "peft")
    runs = {"run@7": run, "other@7": replace(run, name="other@7", fingerprint=lambda: "1")}
    monkeypatch.setattr("lmc.weights.opening.is_run", runs.__contains__)
    monkeypatch.setattr("lmc.weights.opening.open_run", runs.__getitem__)
    found, weights = loaded(tmp_path / "peft")
    assert found.config.rope.pairing == "adjacent"
    assert_close(weights, params, 0)
    with pytest.raises(UserError, match="its weights differ"):
        open_model(tmp_path / "peft", base="other@7")
    assert open_model(tmp_path / "peft", base=str(tmp_path / "unused")).model.rope.pairing == "halves"


def test_an_adapter_on_a_run_takes_only_an_export_of_its_own_step(tmp_path):
    source, _ = adapted(tmp_path / "unused", GPT2, LORA)
    export(replace(source, base=BaseRef("run@7", 7, "seven")), tmp_path / "peft")
    for step in ("seven", "nine"):
        export(replace(in_memory(GPT2)[0], config=Config(), fingerprint=lambda step=step: step), tmp_path / step)
        export(open_model(tmp_path / step), tmp_path / f"{step} again")
    for again in ("", " again"):
        assert open_model(tmp_path / "peft", base=f"{tmp_path}/seven{again}").adapter.kind == "lora"
        with pytest.raises(UserError, match=r"export of other weights.*lmc export RUN@7"):
            open_model(tmp_path / "peft", base=f"{tmp_path}/nine{again}")


@pytest.mark.parametrize("adapter", [LORA, {"adapter.kind": "houlsby"}], ids=["peft", "ours"])
def test_an_export_holds_no_local_path_and_finds_its_base_from_anywhere(tmp_path, monkeypatch, adapter):
    monkeypatch.setenv("HOME", str(home := tmp_path / "alice"))
    source, _ = adapted(home / "project/runs/base", GPT2, adapter)
    source = replace(source, config=Config().replace({"data.path": str(home / "a.txt"), "run.dir": str(home / "run")}))
    for out in (home / "project/exports/near", tmp_path / "far"):
        export(source, out)
        written = b"".join(path.read_bytes() for path in out.iterdir())
        assert not any(word.encode() in written for word in (tmp_path.name, "alice", 'project"', "project/"))
    shutil.move(home / "project", tmp_path / "moved")
    assert open_model(tmp_path / "moved/exports/near").base.name == str(tmp_path / "moved/runs/base")
    with pytest.raises(UserError, match="--base"):
        open_model(tmp_path / "far")
    shutil.move(tmp_path / "moved/runs/base", tmp_path / "base")
    assert open_model(tmp_path / "far").base.name == str(tmp_path / "base")


def test_switched_off_an_adapter_leaves_its_new_tokens_untrained(tmp_path):
    source, params = adapted(tmp_path / "base", GPT2, LORA, tokens=["<a>"])
    export(source, tmp_path / "peft")
    assert "<a>" in open_model(tmp_path / "peft", adapter=False).tokenizer.specials
    table = params["embed.table"]
    assert_close(loaded(tmp_path / "peft", adapter=False)[1]["embed.table"], np.vstack([table, table.mean(0)]))


def test_variants_of_lora_are_refused_by_name(peft):
    original = (peft / "adapter_config.json").read_text()
    for name, value in {
        "peft_type": "ADALORA",
        "task_type": "SEQ_CLS",
        "alora_invocation_tokens": [1],
        "layer_replication": [[0, 2]],
        "use_something_new": True,
        "init_lora_weights": "loftq",
    }.items():
        edit_json(peft / "adapter_config.json", **{name: value})
        with pytest.raises(UserError, match=name):
            open_model(peft)
        (peft / "adapter_config.json").write_text(original)


def test_training_on_from_an_adapter_keeps_its_dropout_unless_told(peft):
    edit_json(peft / "adapter_config.json", lora_dropout=0.25)
    config = Config().replace({"init.base": str(peft)})
    assert apply_base(config)[0].adapter.dropout == 0.25
    assert apply_base(config.replace({"adapter.kind": "lora", "adapter.dropout": 0}))[0].adapter.dropout == 0


def going_on_from(folder, *tokens):
    """The config and the first weights of a run that starts from an adapter and adds tokens."""
    config, source = apply_base(Config().replace({"init.base": str(folder), "data.special_tokens": tokens}))
    size = source.tokenizer.with_tokens(tokens).vocab_size
    config = resolve(config, vocab_size=size, steps_per_epoch=None, accelerator=False)
    assert apply_base(parse_saved_config(dump_config(config), ""))[0].adapter == config.adapter  # so that it resumes
    model = Decoder(config.model, config.adapter)
    return config, initial_params(config, model, source, abstract_params(model, None))


def test_training_on_with_more_tokens_keeps_the_rows_that_the_adapter_trained(tmp_path):
    source, params = adapted(tmp_path / "base", {}, IA3, tokens=["<a>"])
    export(source, tmp_path / "adapter")
    rows = np.vstack([params["embed.table"], params["embed.added"]])
    assert_close(going_on_from(tmp_path / "adapter", "<b>")[1]["embed.added"], np.vstack([rows[-1], rows.mean(0)]))


def test_training_on_with_a_token_in_a_spare_row_trains_that_row(tmp_path):
    source, _ = adapted(tmp_path / "base", {}, IA3)
    export(replace(source, tokenizer=Vocabulary("char", LETTERS.symbols[:-2])), tmp_path / "adapter")
    config, params = going_on_from(tmp_path / "adapter", "<a>")
    assert len(params["embed.table"]) == len(LETTERS.symbols) - 2 and config.adapter.new_tokens == 3


def test_an_adapter_in_the_place_of_its_base_is_refused(tmp_path):
    export(adapted(tmp_path / "base", {}, IA3)[0], tmp_path / "adapter")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match="itself an adapter"):
        open_model((tmp_path / "adapter").rename(tmp_path / "base"))


def test_an_export_is_scored_with_the_layouts_of_its_run(tmp_path):
    task = {"taskname": "echo", "prompt_template": "{a} {b}", "answer_field": "b"}
    run = Config().replace({"data.prompt_format": "plain", "data.task_templates": [task], "data.length": 8})
    export(replace(in_memory()[0], config=run), tmp_path / "out")
    data = scoring_config(open_model(tmp_path / "out"), {"data.dataset": "tasks"}).data
    assert (data.prompt_format, data.task_templates, data.length) == ("plain", run.data.task_templates, 8)


def test_stray_and_missing_adapter_tensors_are_listed(peft):
    def spoil(tensors):
        del tensors["base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"]
        moved = tensors.pop("base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight")
        return tensors | {"base_model.model.lm_head.lora_B.weight": moved}

    edit_tensors(peft / "adapter_model.safetensors", spoil)
    with pytest.raises(UserError, match=r"Missing \(2\).*q_proj.lora_B.*\nUnexpected \(1\).*lm_head.lora_B"):
        open_model(peft)


def test_a_base_within_the_working_directory_is_named_from_there_for_peft(tmp_path, monkeypatch):
    source, _ = adapted(tmp_path / "work/models/base", GPT2, {"adapter.kind": "lora"})
    monkeypatch.chdir(tmp_path / "work")
    export(source, "exports/adapter")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").rename(moved := tmp_path / "moved")
    settings = json.loads((moved / "exports/adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == "./models/base"
    assert open_model(moved / "exports/adapter").base.name == str(moved / "models/base")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"exclude_modules": ["v_proj"]}, r"Unexpected \(4\).*v_proj"),
        ({"layers_to_transform": 0}, r"Unexpected \(8\).*layers\.1"),
        ({"target_modules": r".*_proj"}, r"Missing \(12\).*down_proj"),
        ({"modules_to_save": ["norm", "lm_head"]}, r"Missing \(2\).*lm_head.weight.*model.norm.weight"),
        ({"use_dora": True}, r"Missing \(8\).*lora_magnitude_vector"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors_is_refused(peft, change, message):
    edit_json(peft / "adapter_config.json", **change)
    with pytest.raises(UserError, match=message):
        open_model(peft)


def test_new_tokens_come_back_as_rows_of_their_own(tmp_path):
    source, params = adapted(tmp_path / "base", GPT2, LORA | {"adapter.targets": ("qkv", "embed")}, tokens=["<a>"])
    export(source, tmp_path / "peft")
    assert open_model(tmp_path / "peft").names == source.names
    assert_close(loaded(tmp_path / "peft")[1], params, 0)


def test_a_fresh_dora_unties_the_head_and_changes_no_logit(tmp_path):
    base, weights = in_memory(GPT2)
    export(base, tmp_path / "base")
    options = {"init.base": str(tmp_path / "base"), "adapter.kind": "dora", "adapter.targets": ("qkv", "embed", "head")}
    config, source = apply_base(Config().replace(options))
    config = resolve(config, vocab_size=LETTERS.vocab_size, steps_per_epoch=None, accelerator=False)
    model = Decoder(config.model, config.adapter)
    params = initial_params(config, model, source, abstract_params(model, None))
    assert_close(params["head.lora_magnitude"], np.linalg.norm(weights["embed.table"], axis=1))
    assert_close(logits(model, params, BATCH), logits(Decoder(base.model), weights, BATCH))


def test_a_run_of_format_1_goes_on_training_the_whole_table_of_a_peft_folder():
    command = Config().replace({"init.base": "peft", "adapter.kind": "lora"})
    saved = command.replace({"data.holdout": "tail", "optim.train": ("embed.table",), "model.vocab_size": 9})
    today = command.replace({"data.holdout": "tail", "adapter.new_tokens": 1, "model.vocab_size": 9})
    assert today.replace(migration.former_tables(command, saved)).flat() == saved.flat()
    assert not migration.former_tables(command.replace({"optim.train": ("final_norm",)}), saved)
