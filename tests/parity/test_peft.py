"""PEFT loads our adapters and we load its, with trained-looking values, and the logits match."""

import dataclasses

import jax
import numpy as np
import pytest

from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.weights.huggingface.export import export
from lmc.weights.huggingface.peft.settings import HONOURED, WITHOUT_EFFECT
from lmc.weights.huggingface.tokenizer import tokenizer_files
from lmc.weights.opening import open_model
from tests.exports import FAMILIES, GPT2, LETTERS, adapted, edit_json, edit_tensors, loaded
from tests.parity.reference import IDS, assert_match, our_logits, reloaded, saved, their_logits
from tests.support import LLAMA, as_batch, assert_close, logits

pytestmark = pytest.mark.parity

LORA, IA3 = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.alpha": 3}, {"adapter.kind": "ia3"}
DORA = LORA | {"adapter.kind": "dora"}
OURS = {
    "gpt2-lora": (GPT2, LORA),
    "gpt2-lora-fused": (GPT2, LORA | {"adapter.targets": ("qkv", "up"), "adapter.layers": (1,)}),
    "gpt2-lora-along": (GPT2, LORA | {"adapter.targets": ("value",)}, ["norm", "key.bias"], ["<a>", "<b>"]),
    "gpt2-dora": (GPT2, DORA | {"adapter.targets": ("query", "value", "positions")}),
    "gpt2-ia3": (GPT2, IA3),
    "llama-lora": (LLAMA | {"model.rope.pairing": "adjacent"}, LORA | {"adapter.targets": ("attention", "ffn")}),
    "llama-ia3": (LLAMA, IA3, [], ["<a>"]),
    "mixtral-lora": (FAMILIES["mixtral"], LORA | {"adapter.targets": ("attention", "up", "1.*.down", "router")}),
    "deepseek-lora": (FAMILIES["deepseek_v3"], LORA | {"adapter.targets": ("attention", "shared", "0.ffn")}),
    "gpt_oss-lora": (FAMILIES["gpt_oss"], LORA | {"adapter.targets": ("query", "up", "down", "router")}, ["sinks"]),
    "gemma-lora-along": (FAMILIES["gemma3_text"], LORA | {"adapter.targets": ("attention", "embed")}, ["norm"]),
    "deepseek-ia3": (FAMILIES["deepseek_v3"], IA3 | {"adapter.targets": ("key", "value")}),
}
TIED, QUERY, TABLES, NEW = "llama-biases", ["q_proj"], ["embed_tokens", "lm_head"], LETTERS.vocab_size
ALL = {"target_modules": "all-linear"}
PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"up_proj": 2}}
# A base and PEFT's options. With "added" in its name, a case has two more tokens.
THEIRS = {
    "gpt2-ia3": ("gpt2", {"peft_type": "IA3", "fan_in_fan_out": True}),
    "llama-ia3": (TIED, {"peft_type": "IA3"}),
    "biases": ("gpt2", {"fan_in_fan_out": True, "bias": "all", "modules_to_save": ["lm_head", "ln_f", "mlp"]}),
    "rslora-with-a-bias": ("llama", ALL | PATTERNS | {"use_rslora": True, "lora_bias": True}),
    "one-layer": ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_a_proj"], "layers_to_transform": [1]}),
    "experts": ("deepseek_v3", ALL),
    "gpt_oss": (
        "gpt_oss",
        {"target_modules": QUERY, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "gpt_neox": ("gpt_neox", {"target_modules": ["query_key_value", "dense", "lm_head"]}),
    "dora": (TIED, PATTERNS | {"use_dora": True, "target_modules": ["v_proj", "up_proj", "o_proj", *TABLES]}),
    "pissa": ("llama", {"init_lora_weights": "pissa", "target_modules": r".*\.1\..*_proj", "exclude_modules": QUERY}),
    "olora": ("gpt2", {"init_lora_weights": "olora", "fan_in_fan_out": True}),
    "head": (TIED, {"target_modules": [*QUERY, "lm_head"]}),
    "tables-added": (TIED, {"target_modules": QUERY + TABLES}),
    "tied-tables-added": (TIED, {"target_modules": QUERY + TABLES, "ensure_weight_tying": True}),
    "saved-embedding-added": (TIED, {"target_modules": QUERY, "modules_to_save": ["embed_tokens"]}),
    "saved-tied-tables": (TIED, {"target_modules": QUERY, "modules_to_save": TABLES, "ensure_weight_tying": True}),
    "tokens-added": (TIED, {"target_modules": QUERY, "trainable_token_indices": [NEW + 1, NEW]}),
    "tokens-apart": (
        TIED,
        {"target_modules": QUERY, "trainable_token_indices": {"embed_tokens": [2], "lm_head": [30]}},
    ),
}


@pytest.mark.parametrize("case", OURS)
def test_peft_and_transformers_load_our_adapters(tmp_path, monkeypatch, case):
    import peft

    source, params = adapted(tmp_path / "base", *OURS[case])
    ids = IDS + source.adapter.new_tokens
    expected = logits(Decoder(source.model, source.adapter), params, as_batch(ids))
    assert export(source, tmp_path / "adapter").format == "peft"
    monkeypatch.chdir(tmp_path / "adapter")  # from where PEFT follows the base's relative path
    assert_match(their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), ids), expected)
    export(source, tmp_path / "merged", merge=True)
    assert_match(their_logits(reloaded(tmp_path / "merged"), ids), expected)


def their_base(folder, added=0):
    model = reloaded(folder)
    model.resize_token_embeddings(LETTERS.vocab_size + added, mean_resizing=False)
    return model


def their_adapter(tmp_path, family, options, added=0):
    """Saved by PEFT to `adapter`, on a base in `base`, with trained-looking values."""
    import peft
    import torch

    saved(family, tmp_path / "base")
    options = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | options
    options = {"r": 2, "lora_alpha": 3} | options if options["peft_type"] == "LORA" else options
    model = peft.get_peft_model(their_base(tmp_path / "base", added), peft.get_peft_config(options))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    for name, content in tokenizer_files(LETTERS.with_tokens(["<a>", "<b>"][:added]), None).items():
        (tmp_path / "adapter" / name).write_bytes(content)
    return model.eval()


def logits_in_peft(tmp_path, folder, ids=IDS, added=0):
    import peft

    return their_logits(peft.PeftModel.from_pretrained(their_base(tmp_path / "base", added), tmp_path / folder), ids)


@pytest.mark.parametrize("case", THEIRS)
def test_we_load_merge_and_export_pefts_adapters(tmp_path, case):
    added = 2 * ("added" in case)
    ids = np.arange(64).reshape(2, 32) % (LETTERS.vocab_size + added)
    expected = their_logits(their_adapter(tmp_path, *THEIRS[case], added), ids)
    assert abs(expected - their_logits(their_base(tmp_path / "base", added), ids)).max() > 0.1
    assert_match(our_logits(tmp_path / "adapter", ids), expected)
    assert export(open_model(tmp_path / "adapter"), tmp_path / "again").format == "peft"
    assert_match(logits_in_peft(tmp_path, "again", ids, added), expected)
    export(open_model(tmp_path / "again"), tmp_path / "merged", merge=True)
    assert_match(their_logits(reloaded(tmp_path / "merged"), ids), expected)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("qwen3", "qwen3_moe", "olmo2", "olmo3", "olmoe", "smollm3")
        ),
    ],
)
def test_lora_on_every_linear_layer_comes_in_and_goes_out(tmp_path, family):
    """In Gemma 3 that includes the tower, which no text passes through."""
    expected = their_logits(their_adapter(tmp_path, family, ALL))
    assert_match(our_logits(tmp_path / "adapter"), expected)
    assert export(open_model(tmp_path / "adapter"), tmp_path / "again").format == "peft"
    assert_match(logits_in_peft(tmp_path, "again"), expected)


def test_experts_saved_one_by_one_are_read_as_peft_reads_them(tmp_path):
    """As PEFT wrote them on transformers 4, in which each of Mixtral's experts and its router were linear layers."""
    their_adapter(tmp_path, "mixtral", {"target_modules": QUERY})
    shapes = {f"experts.{n}.{w}": (32, 24) if w == "w2" else (24, 32) for n in range(4) for w in ("w1", "w2", "w3")}
    rng, tensors = np.random.default_rng(0), {}
    for layer in range(2):
        for module, (outputs, inputs) in (shapes | {"gate": (4, 32)}).items():
            name = f"base_model.model.model.layers.{layer}.block_sparse_moe.{module}"
            tensors[f"{name}.lora_A.weight"] = rng.normal(0, 0.2, (2, inputs)).astype("f4")
            tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.2, (outputs, 2)).astype("f4")
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", lambda held: held | tensors)
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=[*QUERY, "w1", "w2", "w3", "gate"])
    expected = logits_in_peft(tmp_path, "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", lora_dropout=0.05, peft_version=None)
    assert_match(our_logits(tmp_path / "adapter"), expected)
    export(open_model(tmp_path / "adapter"), tmp_path / "again")
    assert_match(logits_in_peft(tmp_path, "again"), expected)


def test_dora_has_pefts_gradients(tmp_path):
    import torch

    theirs = their_adapter(tmp_path, "llama", {"target_modules": ["up_proj"], "use_dora": True})
    theirs(torch.tensor(IDS)).logits.square().mean().backward()
    model, params = loaded(tmp_path / "adapter")

    def loss(params):
        bound = bind(model, params)
        return (bound.logits(bound(as_batch(IDS))[0]) ** 2).mean()

    grads, layer = jax.jit(jax.grad(loss))(params), theirs.base_model.model.model.layers[0].mlp.up_proj
    for ours, module in (("a", layer.lora_A), ("b", layer.lora_B), ("magnitude", layer.lora_magnitude_vector)):
        assert_close(grads[f"layers.0.ffn.up.lora_{ours}"], module.default.weight.grad.numpy().T, 1e-4)


def test_each_of_pefts_settings_is_known_or_refused_by_name(tmp_path):
    import peft

    fields = {field.name for config in (peft.LoraConfig, peft.IA3Config) for field in dataclasses.fields(config)}
    refused = {"alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"}
    refused |= {"use_bdlora", "use_qalora"}
    assert fields == {*HONOURED, *WITHOUT_EFFECT, *refused}
    for name in refused:
        peft.LoraConfig().save_pretrained(tmp_path)
        edit_json(tmp_path / "adapter_config.json", **{name: True})
        with pytest.raises(UserError, match=name):
            open_model(tmp_path)
