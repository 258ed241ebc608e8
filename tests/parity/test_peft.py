"""PEFT loads our adapters and we load its, with trained-looking values, and the logits match."""

import pytest

from lmc.model.decoder import Decoder
from lmc.weights.huggingface.export import export
from lmc.weights.loading import open_model
from tests.exports import FAMILIES, GPT2, adapted
from tests.parity.reference import IDS, assert_match, our_logits, randomize, reloaded, saved, their_logits
from tests.support import LLAMA, as_batch, logits

pytestmark = pytest.mark.parity

LORA, IA3 = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.alpha": 3}, {"adapter.kind": "ia3"}
OURS = {
    "gpt2-lora": (GPT2, LORA),
    "gpt2-lora-fused": (GPT2, LORA | {"adapter.targets": ("qkv", "up"), "adapter.layers": (1,)}),
    "gpt2-lora-along": (GPT2, LORA | {"adapter.targets": ("value",)}, ["norm", "key.bias"], ["<a>", "<b>"]),
    "gpt2-ia3": (GPT2, IA3),
    "llama-lora": (LLAMA | {"model.rope.pairing": "adjacent"}, LORA | {"adapter.targets": ("attention", "ffn")}),
    "llama-ia3": (LLAMA, IA3, [], ["<a>"]),
    "mixtral-lora": (FAMILIES["mixtral"], LORA),
    "deepseek-lora": (FAMILIES["deepseek_v3"], LORA | {"adapter.targets": ("attention", "shared", "0.ffn")}),
    "deepseek-ia3": (FAMILIES["deepseek_v3"], IA3 | {"adapter.targets": ("key", "value")}),
}
THEIRS = {
    "gpt2-lora": ("gpt2", "Lora", {"fan_in_fan_out": True}),
    "gpt2-ia3": ("gpt2", "IA3", {"fan_in_fan_out": True}),
    "gpt2-biases": ("gpt2", "Lora", {"fan_in_fan_out": True, "bias": "all", "modules_to_save": ["lm_head", "ln_f"]}),
    "llama-lora": (
        "llama",
        "Lora",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3},
            "alpha_pattern": {"up_proj": 2},
        },
    ),
    "llama-ia3": ("llama-biases", "IA3", {}),
    "deepseek-lora": ("deepseek_v3", "Lora", {"target_modules": ["kv_b_proj", "q_a_proj"], "layers_to_transform": [1]}),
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


@pytest.mark.parametrize("case", THEIRS)
def test_we_load_pefts_adapters(tmp_path, case):
    import peft
    import torch

    family, kind, options = THEIRS[case]
    plain = their_logits(saved(family, tmp_path / "base"))
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **options)
    theirs = randomize(peft.get_peft_model(reloaded(tmp_path / "base"), config), only="default")
    for parameter in theirs.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    theirs.save_pretrained(tmp_path / "adapter")
    expected = their_logits(theirs)
    assert abs(expected - plain).max() > 0.1
    assert_match(our_logits(tmp_path / "adapter"), expected)
    export(open_model(tmp_path / "adapter"), tmp_path / "merged", merge=True)
    assert_match(their_logits(reloaded(tmp_path / "merged")), expected)
