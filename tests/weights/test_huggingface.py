"""Import and export without PyTorch. That transformers agrees is for tests/parity to show."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmc.config import MeshConfig
from lmc.data.hub import is_hub_name
from lmc.data.records import Record
from lmc.data.tokenizers import BYTES, END, Vocabulary
from lmc.data.tokenizers.published import load_pretrained
from lmc.errors import RunError, UserError
from lmc.inference.serving import Served
from lmc.model.decoder import Decoder
from lmc.parallel.mesh import build_mesh
from lmc.weights.huggingface.export import export
from lmc.weights.huggingface.family import read_config
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from tests.exports import FAMILIES, GPT2, LATENT, LETTERS, edit_json, edit_tensors, in_memory, loaded
from tests.support import LLAMA, MOE, assert_close, load_config, logits, random_batch


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for family, options in FAMILIES.items():
        export(in_memory(options)[0], root / family)
    return root


@pytest.fixture
def copy_of(exports, tmp_path):
    return lambda family: shutil.copytree(exports / family, tmp_path / family)


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_comes_back_as_it_left(exports, family):
    assert json.loads((exports / family / "config.json").read_text())["model_type"] == family
    found, expected = loaded(exports / family)[1], in_memory(FAMILIES[family])[1]
    if family == "gemma3_text":  # which stores its gains less 1
        expected = {name: value - 1 + 1 if name.endswith(".scale") else value for name, value in expected.items()}
    assert_identical(found, expected)


def test_shards_load_onto_a_mesh_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.weights.huggingface.safetensors_io.SHARD_BYTES", 3000)
    source, params = in_memory(FAMILIES["deepseek_v3"])
    export(source, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 3
    _, found = load_weights(open_model(tmp_path / "out"), build_mesh(MeshConfig(fsdp=2, expert=2, tensor=2)))
    assert found["layers.1.ffn.experts.up.kernel"].addressable_shards[0].data.shape == (2, 8, 4)
    assert_identical(found, params)

    next((tmp_path / "out").glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match="has no model-00002-of"):
        open_model(tmp_path / "out")
    edit_json(tmp_path / "out/model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    with pytest.raises(UserError, match="in the same folder"):
        open_model(tmp_path / "out")


def test_bfloat16_rounds_all_but_the_balancing_bias(tmp_path):
    source, params = in_memory(FAMILIES["deepseek_v3"])
    export(source, tmp_path / "out", dtype="bfloat16")
    rounded = {name: value if "balance" in name else value.astype("bfloat16") for name, value in params.items()}
    assert_identical(loaded(tmp_path / "out")[1], {name: value.astype("f4") for name, value in rounded.items()})


def test_adjacent_rotary_pairs_are_reordered_for_llama(tmp_path):
    source, params = in_memory(LLAMA, {"model.rope.pairing": "adjacent", "model.bias": True})
    assert export(source, tmp_path / "out").format == "transformers"
    batch = random_batch(2)
    assert_close(logits(*loaded(tmp_path / "out"), batch), logits(Decoder(source.model), params, batch))


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({}, ["model.positions sinusoidal"]),
        (GPT2 | MOE, ["model.moe"]),
        (LLAMA | {"model.parallel_branches": True}, ["model.parallel_branches True"]),
        (LLAMA | {"model.attention_sinks": True}, ["model.attention_sinks True"]),
        (
            FAMILIES["olmoe"] | {"model.moe.experts": 0, "model.moe.shared_experts": 1},
            ["model.qk_norm_all_heads True", "model.qkv_limit 1.0"],
        ),
        (FAMILIES["gemma3_text"] | {"model.attention_scale": 0.3}, ["model.attention_scale 0.3"]),
        (LLAMA | {"model.rope.dim": 2}, ["model.rope.dim 2"]),
        (LATENT | {"model.window": 4}, ["model.window 4"]),
    ],
)
def test_a_model_with_no_counterpart_keeps_our_format_and_is_told_why(tmp_path, options, lacking):
    source, params = in_memory(options)
    assert export(source, tmp_path / "out")[1:] == ("lmc", lacking)
    model, found = loaded(tmp_path / "out")
    assert model.config.flat() == source.model.flat()
    assert_identical(found, params)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt2", {"model_type": "bert"}, 'model_type is "bert"'),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("deepseek_v3", {"sliding_window": 4}, "sliding_window"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function"),
        ("gpt2", {"n_embd": "wide"}, "width"),
        ("gpt2", {"vocab_size": None}, "vocabulary"),
        ("llama", {"rope_scaling": {"type": "axial"}}, 'rope_type is "axial"'),
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}}, "2 numbers each"),
        ("llama", {"rope_scaling": {"type": "default", "mrope_section": [1, 1]}}, "mrope_section"),
        ("llama", {"rope_scaling": "linear"}, "wrong kind"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("mistral", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("qwen3_moe", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3_moe", {"num_experts_per_tok": 1, "norm_topk_prob": True}, "num_experts_per_tok"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters has rope_type"),
        ("olmo3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}}, "must be unscaled"),
        ("olmo2", {"sliding_window": 4}, "sliding_window"),
        ("olmoe", {"head_dim": 2}, "head_dim"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gpt_neox", {"rotary_pct": 0.75}, "rotary_pct"),
        ("gpt_oss", {"swiglu_alpha": 2}, "swiglu_alpha"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(copy_of, family, changes, named):
    folder = copy_of(family)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=f"The config of {re.escape(str(folder))}.*{named}"):
        open_model(folder)


def test_a_settings_other_name_wins_as_in_transformers(copy_of):
    folder = copy_of("gpt2")
    edit_json(folder / "config.json", n_head=4, num_attention_heads=2)
    assert open_model(folder).model.heads == 2


def test_every_token_that_ends_a_text_stops_replies_and_survives_an_export(copy_of, tmp_path):
    edit_json((folder := copy_of("gpt2")) / "generation_config.json", eos_token_id=[3, LETTERS.eos_id, 50256])
    served = Served(open_model(folder), {"mesh.data": 1})
    assert served.prompt(Record("", {"prompt": "a"})).stop_ids == [LETTERS.eos_id, 3]
    export(served.source, tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [LETTERS.eos_id, 3]


def test_a_tied_table_may_be_stored_as_the_head_and_beside_another_trainers_files(copy_of):
    folder = copy_of("gpt2")
    names = {"transformer.wte.weight": "lm_head.weight"}
    edit_tensors(folder / "model.safetensors", lambda held: {names.get(name, name): held[name] for name in held})
    (folder / "checkpoints").mkdir()
    assert_identical(loaded(folder)[1], in_memory(GPT2)[1])
    edit_json(folder / "lmc.json", data={"prompt_format": "unheard-of"})
    with pytest.raises(UserError, match=r"lmc\.json is damaged"):
        open_model(folder)


@pytest.mark.parametrize(("options", "name"), [(GPT2, "lmc.json"), ({}, "config.json")])
def test_an_export_of_a_newer_format_is_refused(tmp_path, options, name):
    export(in_memory(options)[0], tmp_path / "out")
    edit_json(tmp_path / "out" / name, format_version=3)
    with pytest.raises(UserError, match=f"{name} has format version 3"):
        open_model(tmp_path / "out")


def test_a_config_that_is_too_deep_or_too_large_is_refused(copy_of):
    config = copy_of("gpt2") / "config.json"
    for depth in (32, 900, 10**5):
        config.write_text(f'{{"model_type": "gpt2", "pruned_heads": {"[" * depth}{"]" * depth}}}')
        with pytest.raises(UserError, match=r"pruned_heads is|recursion depth"):
            open_model(config.parent)
    os.truncate(config, 2**26 + 1)
    with pytest.raises(UserError, match="over 64 MiB"):
        open_model(config.parent)


def test_a_mistyped_path_never_reaches_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("the hub was asked"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exports/tuned").mkdir(parents=True)
    for name, message in {
        "exports/tunde": "no folder exports/tunde. Did you mean tuned?",
        "runs/nope": "no folder runs/nope",
        "runs/nope@best": "no folder runs/nope",
        "a" * 300: "no folder",
        "base.nemo": "checkpoints are not read",
    }.items():
        with pytest.raises(UserError, match=message):
            open_model(name)
    with pytest.raises(UserError, match="no such folder"):
        load_pretrained("exports/tunde")
    (tmp_path / "hub/models--exports--cached").mkdir(parents=True)
    assert is_hub_name("exports/cached") and is_hub_name("someone/model")


def test_latent_scores_are_scaled_by_the_whole_head_and_by_yarn(exports):
    settings = json.loads((exports / "deepseek_v3/config.json").read_text())
    settings |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "rope_scaling": None}
    assert Decoder(read_config(settings, "").model).layers[0].attention.scale == pytest.approx(0.2041, abs=1e-4)
    settings["rope_scaling"] = {"type": "yarn", "factor": 40, "mscale": 0.5, "mscale_all_dim": 1.0}
    scale = Decoder(read_config(settings, "").model).layers[0].attention.scale
    assert scale == pytest.approx(0.2041 * 1.3689**2, abs=1e-4)


def test_missing_unexpected_and_misshapen_weights_are_all_listed(copy_of):
    folder = copy_of("llama")

    def spoil(tensors):
        tensors["score.weight"] = tensors.pop("model.embed_tokens.weight")
        return tensors | {"model.norm.weight": np.ones(3, "f4")}

    edit_tensors(folder / "model.safetensors", spoil)
    with pytest.raises(UserError) as error:
        open_model(folder)
    assert str(error.value).splitlines()[1:] == [
        "Missing (1): model.embed_tokens.weight",
        "Unexpected (1): score.weight",
        "Wrong shape (1): model.norm.weight is [3], not [16]",
    ]


def test_old_gpt2_files_load_with_their_masks_and_a_copy_of_the_table(copy_of):
    folder = copy_of("gpt2")

    def age(tensors):
        bare = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        return bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "lm_head.weight": bare["wte.weight"]}

    edit_tensors(folder / "model.safetensors", age)
    (folder / "config.json").write_bytes(
        b"\xef\xbb\xbf" + (folder / "config.json").read_bytes().replace(b"\n", b"\r\n")
    )
    assert_identical(loaded(folder)[1], in_memory(GPT2)[1])


def test_a_stored_head_wins_over_a_stale_flag_and_a_missing_one_is_not_made_up(copy_of, caplog):
    edit_json((folder := copy_of("llama")) / "config.json", tie_word_embeddings=True)
    assert_identical(loaded(folder)[1], in_memory(FAMILIES["llama"])[1])
    assert "lm_head.weight differs" in caplog.text
    edit_json((folder := copy_of("gpt2")) / "config.json", tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"no lm_head\.weight.* set tie_word_embeddings to true"):
        open_model(folder)


def test_pickled_quantised_and_damaged_files_are_refused(copy_of):
    folder = copy_of("gpt2")
    weights = folder / "model.safetensors"
    edit_tensors(weights, lambda tensors: {name: value.astype("i1") for name, value in tensors.items()})
    with pytest.raises(UserError, match="Quantised"):
        loaded(folder)
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match="damaged or incomplete"):
        open_model(folder)
    weights.rename(folder / "pytorch_model.BIN")
    with pytest.raises(UserError, match="Pickled weights"):
        open_model(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json cannot be read"):
        open_model(folder)
    with pytest.raises(UserError, match="There is no folder"):
        open_model(folder / "nowhere")


def test_a_fingerprint_follows_the_weights_and_not_their_place(exports, copy_of):
    folder, original = copy_of("gpt2"), open_model(exports / "gpt2").fingerprint()
    assert open_model(folder).fingerprint() == original
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.wte.weight"][20, 3] += 1e-3
    edit_tensors(folder / "model.safetensors", lambda _: tensors)
    assert open_model(folder).fingerprint() != original


def test_an_export_replaces_only_an_export_and_only_when_whole(copy_of, monkeypatch):
    folder, (source, _) = copy_of("gpt2"), in_memory(LLAMA)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(UserError, match="--overwrite"):
        export(source, folder)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Free some space"):
        patch.setattr("lmc.weights.huggingface.safetensors_io.save_file", full_disk)
        export(source, folder, overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert list(folder.parent.iterdir()) == [folder]

    def stopped_once_the_old_is_aside(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        os.rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", stopped_once_the_old_is_aside)
        export(source, folder, overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    export(source, folder, overwrite=True)
    assert open_model(folder).model.norm == "rms"
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt, which no export wrote"):
        export(source, folder, overwrite=True)
    (folder / "lmc.json").write_text('{"format_version": 3, "files": ["notes.txt"]}')
    with pytest.raises(UserError, match="format version 3"):
        export(source, folder, overwrite=True)


@pytest.mark.parametrize(
    ("tokenizer", "text"),
    [
        (LETTERS, f"Sé a\nb{END}c"),
        (BYTES.with_tokens([END]), f"\x00 é\xad🙂\n\x7f{END}"),
        (Vocabulary("word", ["<eos>", "a", "b", "<unk>"], lower=True, newline="<eos>", unknown="<unk>"), "A  c\nb"),
        (Vocabulary("word", ["a", "<S>"], newline="<S>", opening=True), "a a\na"),
    ],
    ids=["char", "byte", "word", "sentences"],
)
def test_our_vocabularies_leave_as_tokenizers_that_give_the_same_ids(tmp_path, tokenizer, text):
    export(in_memory(GPT2, tokenizer=tokenizer)[0], tmp_path / "out")
    assert open_model(tmp_path / "out").tokenizer.fingerprint == tokenizer.fingerprint
    theirs = load_pretrained(tmp_path / "out")
    assert theirs.encode(text) == tokenizer.encode(text)
    assert (theirs.start_ids, theirs.eos_id) == (tokenizer.start_ids, tokenizer.eos_id)
    assert tokenizer.unit == "word" or theirs.decode(theirs.encode(text)) == text


@pytest.mark.parametrize("head", ["absent", "copied", "own"])
def test_a_hub_models_weights_are_fetched_late_unless_its_tied_flag_is_stale(copy_of, hub, tmp_path, head):
    folder = copy_of("gpt2")
    if head != "absent":
        edit_tensors(
            folder / "model.safetensors",
            lambda held: held | {"lm_head.weight": held["transformer.wte.weight"] + (head == "own")},
        )
    commit = hub.push("someone/model", {path.name: path.read_bytes() for path in folder.iterdir()})
    source = open_model("someone/model")
    assert (source.name, source.model.tie_embeddings) == (f"someone/model@{commit}", head != "own")
    assert any((tmp_path / "hub").rglob("model.safetensors")) == (head == "own")
    hub.push("someone/model", {"model.safetensors": b"a later revision"})
    assert_identical(load_weights(source)[1], load_weights(open_model(folder))[1])


def test_a_revision_names_a_training_checkpoint_and_is_pinned_to_its_commit(hub, tmp_path):
    steps = {}
    for seed, branch in enumerate(("step1000", "step2000")):
        source, params = in_memory(FAMILIES["gpt_neox"], seed=seed)
        files = Path(export(source, tmp_path / branch).folder).iterdir()
        steps[f"@{branch}"] = hub.push("lab/pythia", {path.name: path.read_bytes() for path in files}, branch), params
    steps |= {"": steps["@step2000"], f"@{steps['@step1000'][0]}": steps["@step1000"]}
    for revision, (commit, params) in steps.items():
        source = open_model(f"lab/pythia{revision}")
        assert source.name == f"lab/pythia@{commit}"
        assert_identical(load_weights(source)[1], params)
    with pytest.raises(UserError, match="lab/pythia@step3000"):
        open_model("lab/pythia@step3000")


def test_the_flags_that_the_manual_gives_for_each_family_make_that_family(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/huggingface.md").read_text()
    rows = dict(re.findall(r"^\| ([\w -]+) \| (?:Llama's, and )?`(--[^`]+)` \|$", manual, re.MULTILINE))
    for title, family in {
        "GPT-2": "gpt2",
        "Llama": "llama",
        "Mixtral": "mixtral",
        "DeepSeek-V3": "deepseek_v3",
        "Qwen3": "qwen3",
        "Gemma 3": "gemma3_text",
        "OLMo 2": "olmo2",
        "GPT-NeoX": "gpt_neox",
        "gpt-oss": "gpt_oss",
    }.items():
        flags = f"{'' if family in ('gpt2', 'gpt_neox') else rows['Llama']} {rows[title]}"
        options = load_config(flags.split()).flat(given=True)
        assert export(in_memory(options)[0], tmp_path / family).lacking == []
        assert json.loads((tmp_path / family / "config.json").read_text())["model_type"] == family


def test_a_hub_name_without_the_extra_gives_only_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.utils", None)
    with pytest.raises(UserError, match=r"^This needs huggingface_hub.* pip install .*transformers"):
        open_model("owner/model")
