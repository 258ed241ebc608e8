"""The model families of transformers, and the translation of each one's config, both ways."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.weights.huggingface.config_json import (
    Options,
    Settings,
    read_activation,
    read_rope,
    reading,
    require,
    write_activation,
    write_rope,
)
from lmc.weights.huggingface.family_tables import deepseek_table, gpt2_table, llama_table, mixtral_table
from lmc.weights.huggingface.tables import Table


class Family(NamedTuple):
    architecture: str
    defaults: Settings  # what transformers assumes where config.json is silent
    read: Callable[[Settings], Options]
    write: Callable[[ModelConfig], Settings] | None  # the nearest config; export reads it back to see what was lost
    table: Callable[[ModelConfig], Table]
    ignored: str = r"\.rotary_emb\.inv_freq$"  # stored buffers, which are recomputed here


# Settings that are options of ours under another name.
GPT2_NAMES = {
    "vocab_size": "vocab_size",
    "n_positions": "max_positions",
    "n_embd": "width",
    "n_layer": "layers",
    "n_head": "heads",
    "n_inner": "ffn_width",
    "layer_norm_epsilon": "norm_eps",
    "resid_pdrop": "dropout",
    "attn_pdrop": "attention_dropout",
    "embd_pdrop": "embedding_dropout",
    "initializer_range": "init_std",
    "tie_word_embeddings": "tie_embeddings",
}
LLAMA_NAMES = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_positions",
    "hidden_size": "width",
    "intermediate_size": "ffn_width",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "rms_norm_eps": "norm_eps",
    "attention_dropout": "attention_dropout",
    "initializer_range": "init_std",
    "tie_word_embeddings": "tie_embeddings",
}
MLA_NAMES = {
    "kv_lora_rank": "mla.kv_rank",
    "qk_nope_head_dim": "mla.nope_size",
    "qk_rope_head_dim": "mla.rope_size",
    "v_head_dim": "mla.value_size",
}
# Other names that transformers takes for a setting, and that win over its own.
SYNONYMS = {
    "gpt2": {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    "mixtral": {"num_experts": "num_local_experts"},
    "deepseek_v2": {"num_experts": "n_routed_experts"},
    "deepseek_v3": {"num_local_experts": "n_routed_experts"},
}


def _read(settings: Settings, names: dict[str, str]) -> Options:
    return {ours: settings[theirs] for theirs, ours in names.items()}


def _write(model: ModelConfig, names: dict[str, str]) -> Settings:
    options = model.flat() | {"attention_dropout": model.attention_dropout_rate}
    options["embedding_dropout"] = model.dropout if model.embedding_dropout is None else model.embedding_dropout
    return {theirs: options[ours] for theirs, ours in names.items()}


def _read_gpt2(settings: Settings) -> Options:
    require(settings, scale_attn_weights=(True,), scale_attn_by_inverse_layer_idx=(False,), sliding_window=())
    return _read(settings, GPT2_NAMES) | {
        "ffn_width": settings["n_inner"] or 4 * settings["n_embd"],
        "positions": "learned",
        "activation": read_activation(settings, "activation_function"),
    }


def _write_gpt2(model: ModelConfig) -> Settings:
    return _write(model, GPT2_NAMES) | {"activation_function": write_activation(model.activation)}


def _read_shared(settings: Settings, latent: bool = False) -> Options:
    """What Llama and all its descendants have in common."""
    options = _read(settings, LLAMA_NAMES) | read_rope(settings, latent)
    options |= {"activation": read_activation(settings, "hidden_act"), "gated_mlp": True, "norm": "rms"}
    if not latent:
        options |= {"kv_heads": settings["num_key_value_heads"], "head_size": settings.get("head_dim")}
    return options | {"bias": False, "dropout": 0.0, "rope.pairing": "halves"}


def _write_shared(model: ModelConfig, latent: bool = False) -> Settings:
    settings = _write(model, LLAMA_NAMES) | write_rope(model.rope, model.mla.scale_factor if latent else 1.0)
    settings |= {"hidden_act": write_activation(model.activation), "num_key_value_heads": model.kv_heads or model.heads}
    return settings if latent else settings | {"head_dim": model.ordinary_head_size}


def _check_heads(settings: Settings) -> None:
    """Transformers insists on this for some families, so an export must keep to it."""
    if settings["hidden_size"] % settings["num_attention_heads"]:
        raise UserError("hidden_size must divide by num_attention_heads.")


def _read_llama(settings: Settings) -> Options:
    require(settings, sliding_window=())
    _check_heads(settings)
    biases = {"bias": settings.get("mlp_bias", False), "attention_bias": settings.get("attention_bias", False)}
    return _read_shared(settings) | biases


def _write_llama(model: ModelConfig) -> Settings:
    attention = model.bias if model.attention_bias is None else model.attention_bias
    return _write_shared(model) | {"mlp_bias": model.bias, "attention_bias": attention}


def _read_mistral(settings: Settings) -> Options:
    require(settings, layer_types=())
    return _read_shared(settings) | {"window": settings["sliding_window"]}


def _write_mistral(model: ModelConfig) -> Settings:
    return _write_shared(model) | {"sliding_window": model.window}


def _read_qwen2(settings: Settings) -> Options:
    window = settings["sliding_window"] if settings.get("use_sliding_window") else None
    kinds = settings.get("layer_types") or ()
    sliding = {kind == "sliding_attention" for kind in kinds} or {
        layer >= settings["max_window_layers"] for layer in (0, settings["num_hidden_layers"] - 1)
    }
    if window and len(sliding) > 1:
        raise UserError("use_sliding_window gives only some layers a window, which lmc does not implement.")
    options = {"window": window if True in sliding else None, "attention_bias": True, "attention_out_bias": False}
    return _read_shared(settings) | options


def _write_qwen2(model: ModelConfig) -> Settings:
    return _write_mistral(model) | {"use_sliding_window": bool(model.window), "max_window_layers": 0}


def _read_mixtral(settings: Settings) -> Options:
    require(settings, router_jitter_noise=(0,))
    if settings["num_experts_per_tok"] == 1:
        raise UserError("num_experts_per_tok is 1, which lmc does not implement: the lone expert's weight is always 1.")
    routing = {"moe.experts": settings["num_local_experts"], "moe.top_k": settings["num_experts_per_tok"]}
    return _read_mistral(settings) | routing | {"moe.shared_experts": 0, "moe.normalize": True}


def _write_mixtral(model: ModelConfig) -> Settings:
    return _write_mistral(model) | {
        "intermediate_size": model.moe.expert_width or model.ffn_width,
        "num_local_experts": max(model.moe.experts, 2),
        "num_experts_per_tok": max(model.moe.chosen, 2),
    }


def _read_deepseek(router: str, settings: Settings) -> Options:
    """V2 scores experts with a softmax and V3 with a sigmoid."""
    require(settings, mlp_bias=(False,), sliding_window=(), num_key_value_heads=(settings["num_attention_heads"],))
    if router == "softmax":
        _check_heads(settings)
    adjacent = router == "softmax" or settings.get("rope_interleave", True)
    options = _read_shared(settings, latent=True) | _read(settings, MLA_NAMES)
    options |= {"attention": "mla", "mla.q_rank": settings["q_lora_rank"] or 0}
    options |= {"attention_bias": settings.get("attention_bias"), "rope.pairing": "adjacent" if adjacent else "halves"}
    dense, layers = settings["first_k_dense_replace"], min(settings["num_hidden_layers"], 2**16)
    if dense >= layers or not settings["n_routed_experts"]:
        return options

    require(settings, scoring_func=(router,), moe_layer_freq=(1,))
    if router == "softmax":
        require(settings, topk_method=("greedy", "group_limited_greedy"), norm_topk_prob=(False,))
    else:
        require(settings, topk_method=("noaux_tc",))
    if router == "sigmoid" or settings.get("topk_method") == "group_limited_greedy":
        options |= {"moe.groups": settings["n_group"], "moe.top_groups": settings["topk_group"]}
    return options | {
        "moe.layers": tuple(range(dense, layers)),
        "moe.router": router,
        "moe.experts": settings["n_routed_experts"],
        "moe.shared_experts": settings["n_shared_experts"] or 0,
        "moe.top_k": settings["num_experts_per_tok"],
        "moe.expert_width": settings["moe_intermediate_size"],
        "moe.scaling_factor": settings["routed_scaling_factor"],
        "moe.normalize": bool(settings["norm_topk_prob"]),
    }


def _write_deepseek(router: str, model: ModelConfig) -> Settings:
    moe, v3 = model.moe, router == "sigmoid"
    # V3 ranks a group by its best two experts, so it cannot have groups of one.
    grouped = (moe.top_groups or moe.groups) < moe.groups and moe.experts >= moe.groups * (1 + v3)
    settings = _write_shared(model, latent=True) | _write(model, MLA_NAMES)
    return settings | {
        "q_lora_rank": model.mla.q_rank or None,
        "attention_bias": bool(model.attention_bias),
        "first_k_dense_replace": min(model.moe_layers, default=model.layers),
        "n_routed_experts": moe.experts or 2,
        "n_shared_experts": moe.shared_experts,
        "num_experts_per_tok": moe.chosen or 2,
        "moe_intermediate_size": moe.expert_width or model.ffn_width,
        "routed_scaling_factor": moe.scaling_factor,
        "norm_topk_prob": v3 and moe.normalizes,
        "n_group": moe.groups if grouped else 1,
        "topk_group": moe.top_groups if grouped else 1,
        "topk_method": "noaux_tc" if v3 else "group_limited_greedy" if grouped else "greedy",
        **({"rope_interleave": model.rope.pairing == "adjacent"} if v3 else {}),
    }


GPT2: Settings = dict(zip(GPT2_NAMES, (50257, 1024, 768, 12, 12, None, 1e-5, 0.1, 0.1, 0.1, 0.02, True), strict=True))
GPT2 |= {"activation_function": "gelu_new"}
LLAMA: Settings = dict(zip(LLAMA_NAMES, (32000, 2048, 4096, 11008, 32, 32, 1e-6, 0.0, 0.02, False), strict=True))
LLAMA |= {"hidden_act": "silu", "rope_theta": 10000.0, "num_key_value_heads": None}
MISTRAL = LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8}
MISTRAL |= {"max_position_embeddings": 131072, "sliding_window": 4096}
MIXTRAL = MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN2 = LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
QWEN2 |= {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
# DeepSeek's own code and transformers assume different sizes and routing, so a config must state them.
DEEPSEEK = {key: LLAMA[key] for key in ("hidden_act", "rope_theta", "rms_norm_eps", "attention_dropout")}
DEEPSEEK |= {"initializer_range": 0.02, "tie_word_embeddings": False}

FAMILIES = {
    "gpt2": Family("GPT2LMHeadModel", GPT2, _read_gpt2, _write_gpt2, gpt2_table, r"\.attn\.(masked_)?bias$"),
    "llama": Family("LlamaForCausalLM", LLAMA, _read_llama, _write_llama, llama_table),
    "mistral": Family("MistralForCausalLM", MISTRAL, _read_mistral, _write_mistral, llama_table),
    "qwen2": Family("Qwen2ForCausalLM", QWEN2, _read_qwen2, _write_qwen2, llama_table),
    "mixtral": Family("MixtralForCausalLM", MIXTRAL, _read_mixtral, _write_mixtral, mixtral_table),
    **{
        f"deepseek_v{version}": Family(
            f"DeepseekV{version}ForCausalLM",
            DEEPSEEK,
            partial(_read_deepseek, router),
            partial(_write_deepseek, router),
            deepseek_table,
        )
        for version, router in ((2, "softmax"), (3, "sigmoid"))
    },
}


def read_config(settings: Settings, where: str) -> tuple[Family, ModelConfig]:
    """The family and the architecture that a config.json describes."""
    with reading(f"The config of {where}"):
        require({"model_type": str(settings.get("model_type"))}, model_type=tuple(FAMILIES))
        require(settings, quantization_config=(), pruned_heads=({},), attention_chunk_size=(), per_layer_config=({},))
        require(settings, add_cross_attention=(False,), is_encoder_decoder=(False,), is_causal=(True,))
        require(settings, transformers_weights=("model.safetensors", "model.safetensors.index.json"))
        family, synonyms = FAMILIES[settings["model_type"]], SYNONYMS.get(settings["model_type"], {})
        respelt = {name: settings[synonym] for synonym, name in synonyms.items() if synonym in settings}
        model = ModelConfig().replace(family.read(family.defaults | settings | respelt)).explicit()
        if not (model.vocab_size and model.max_positions):
            raise UserError("it must give the size of the vocabulary and the number of positions.")
        return family, model
