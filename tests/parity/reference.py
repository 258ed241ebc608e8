"""Tiny random models of transformers, and both sides' logits. PyTorch is imported only when these are called."""

import copy

import numpy as np

from lmc.weights.huggingface.tokenizer import tokenizer_files
from tests.exports import LETTERS, loaded
from tests.support import as_batch, logits

IDS = np.random.default_rng(0).integers(0, LETTERS.vocab_size, (2, 32))
SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
DEEPSEEK = SIZES | {"num_key_value_heads": 4, "kv_lora_rank": 10, "q_lora_rank": 12, "v_head_dim": 6}
DEEPSEEK |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 8}
DEEPSEEK |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"routed_scaling_factor": 2.5, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}
TWO_KINDS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2}
GEMMA = SIZES | {"head_dim": 12, "sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 3}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}
NEOX = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
# By family, and after a hyphen what is varied.
CASES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0},
    "gpt2-untied": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_inner": 8, "tie_word_embeddings": False}
    | {"activation_function": "relu", "layer_norm_epsilon": 0.1, "bos_token_id": 0, "eos_token_id": 0},
    "llama": SIZES | {"rope_parameters": LLAMA3, "head_dim": 12},
    "llama-biases": SIZES
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    "mistral": SIZES | {"sliding_window": 5, "rms_norm_eps": 0.01},
    "qwen2": SIZES | {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.1}, "tie_word_embeddings": True},
    "qwen2-window": SIZES | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0},
    "qwen2-one-window": SIZES | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "ministral": SIZES | {"sliding_window": 5, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": SIZES | {"num_local_experts": 4},
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v2-lite": DEEPSEEK | {"q_lora_rank": None, "rope_parameters": YARN | {"attention_factor": 1.5}},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3-halves": DEEPSEEK
    | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False, "rope_parameters": None},
    "qwen3": SIZES | {"head_dim": 12, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3-biases": SIZES
    | {"head_dim": 8, "attention_bias": True, "tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3_moe": SIZES | ROUTED | {"moe_intermediate_size": 8, "decoder_sparse_step": 2, "norm_topk_prob": True},
    "qwen3_moe-window": SIZES
    | ROUTED
    | {"moe_intermediate_size": 8, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5},
    "gemma3_text": GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3_text-local": SIZES
    | {"head_dim": 8, "sliding_window": 5, "attention_bias": True, "tie_word_embeddings": False}
    | {"attn_logit_softcapping": 0.1},
    "gemma3": {
        "text_config": GEMMA | {"vocab_size": LETTERS.vocab_size},
        "vision_config": TOWER,
        "mm_tokens_per_image": 4,
    },
    "olmo2": SIZES | {"rms_norm_eps": 0.01, "attention_bias": True, "head_dim": 6},
    "olmo3": SIZES | TWO_KINDS | {"rope_scaling": YARN | {"attention_factor": 1.2}},
    "olmoe": SIZES | ROUTED | {"clip_qkv": 0.8},
    "smollm3": SIZES
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": 0},
    "gpt_neox": NEOX | {"rotary_pct": 0.5, "rotary_emb_base": 100},
    "gpt_neox-sequential": NEOX
    | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.75}},
    "gpt_oss": SIZES | ROUTED | {"head_dim": 12, "intermediate_size": 32, "sliding_window": 5, "swiglu_limit": 1.0},
}


def randomize(model, only=""):
    """Gains and biases too, since ones and zeros hide errors."""
    import torch

    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if only in name:
            gain = ("norm" in name or "ln_" in name or "ia3_l" in name) and not name.endswith("bias")
            tensor.copy_(torch.randn_like(tensor) * 0.2 + gain)
    return model.eval()


def saved(case, folder):
    import transformers

    settings = copy.deepcopy(CASES[case])  # which transformers edits
    config = transformers.AutoConfig.for_model(case.partition("-")[0], vocab_size=LETTERS.vocab_size, **settings)
    return save(randomize(transformers.AutoModelForCausalLM.from_config(config)), folder)


def save(model, folder):
    model.save_pretrained(folder, max_shard_size="20kB")
    for name, content in tokenizer_files(LETTERS, None).items():
        (folder / name).write_bytes(content)
    return model


def reloaded(folder):
    """As a user would load it, with every weight accounted for."""
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(str(folder), output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_logits(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(ids)).logits.numpy()


def our_logits(folder, ids=IDS):
    return logits(*loaded(folder), as_batch(ids))


def assert_match(found, expected):
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
