"""DeepSeek-V2: latent attention, and shared and routed experts that are scored with a softmax."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike, layer_numbers
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.family import Architecture
from lmc.weights.huggingface.weight_names import TensorLayout


@register("family", "deepseek_v2")
class DeepseekV2(LlamaLike):
    architecture, rank = "DeepseekV2ForCausalLM", 6
    keys = {key: option for key, option in LlamaLike.keys.items() if option not in ("kv_heads", "head_size")} | {
        "kv_lora_rank": "mla.kv_rank",
        "qk_nope_head_dim": "mla.nope_size",
        "qk_rope_head_dim": "mla.rope_size",
        "v_head_dim": "mla.value_size",
    }
    defaults = LlamaLike.defaults | dict(vocab_size=102400, kv_lora_rank=512, q_lora_rank=1536, v_head_dim=128)
    defaults |= dict(qk_nope_head_dim=128, qk_rope_head_dim=64, first_k_dense_replace=0, moe_intermediate_size=1407)
    defaults |= dict(n_routed_experts=64, n_shared_experts=2, routed_scaling_factor=1.0, norm_topk_prob=False)
    fixed = LlamaLike.fixed | {"attention": "mla", "rope.pairing": "adjacent"}
    supported = {"mlp_bias": (False,)}
    synonyms = {"num_experts": "n_routed_experts"}
    names = LlamaLike.names | {
        "layers.#.attention.query_down": "model.layers.#.self_attn.q_a_proj",
        "layers.#.attention.query_norm": "model.layers.#.self_attn.q_a_layernorm",
        "layers.#.attention.kv_down": "model.layers.#.self_attn.kv_a_proj_with_mqa",
        "layers.#.attention.kv_norm": "model.layers.#.self_attn.kv_a_layernorm",
        "layers.#.attention.key": TensorLayout("model.layers.#.self_attn.kv_b_proj", by_head=True),
        "layers.#.attention.value": TensorLayout("model.layers.#.self_attn.kv_b_proj", by_head=True),
        "layers.#.ffn.router": "model.layers.#.mlp.gate",
        "layers.#.ffn.router.balance_bias": "model.layers.#.mlp.gate.e_score_correction_bias",
    }
    for part in ("gate", "up", "down"):
        names[f"layers.#.ffn.experts.{part}"] = f"model.layers.#.mlp.experts.*.{part}_proj"
        names[f"layers.#.ffn.shared.{part}"] = f"model.layers.#.mlp.shared_experts.{part}_proj"
    whole_heads = latent = True
    router, smallest_group = "softmax", 1
    supported_routing: Settings = {"topk_method": ("greedy", "group_limited_greedy"), "norm_topk_prob": (False,)}

    def read(self, settings: Settings) -> Options:
        require(settings, num_key_value_heads=(settings["num_attention_heads"],))
        options = super().read(settings)
        options |= {"mla.q_rank": settings["q_lora_rank"] or 0, "attention_bias": settings.get("attention_bias")}
        dense, layers = settings["first_k_dense_replace"], len(layer_numbers(settings))
        if dense >= layers or not settings["n_routed_experts"]:
            return options

        require(settings, scoring_func=(self.router,), moe_layer_freq=(1,), **self.supported_routing)
        if self.router == "sigmoid" or settings.get("topk_method") == "group_limited_greedy":
            options |= {"moe.groups": settings["n_group"], "moe.top_groups": settings["topk_group"]}
        return options | {
            "moe.layers": tuple(range(dense, layers)),
            "moe.router": self.router,
            "moe.experts": settings["n_routed_experts"],
            "moe.shared_experts": settings["n_shared_experts"] or 0,
            "moe.top_k": settings["num_experts_per_tok"],
            "moe.expert_width": settings["moe_intermediate_size"],
            "moe.scaling_factor": settings["routed_scaling_factor"],
            "moe.normalize": bool(settings["norm_topk_prob"]),
        }

    def write(self, model: ModelConfig) -> Settings:
        moe = model.moe
        grouped = moe.limits_groups and moe.experts >= moe.groups * self.smallest_group
        return super().write(model) | {
            "num_key_value_heads": model.kv_heads or model.heads,
            "q_lora_rank": model.mla.q_rank or None,
            "attention_bias": bool(model.attention_bias),
            "first_k_dense_replace": min(model.moe_layers, default=model.layers),
            "n_routed_experts": moe.experts or 2,
            "n_shared_experts": moe.shared_experts,
            "num_experts_per_tok": moe.chosen or 2,
            "moe_intermediate_size": moe.expert_width or model.ffn_width,
            "routed_scaling_factor": moe.scaling_factor,
            "norm_topk_prob": False,
            "n_group": moe.groups if grouped else 1,
            "topk_group": moe.top_groups if grouped else 1,
            "topk_method": "group_limited_greedy" if grouped else "greedy",
        }

    def describe(self, settings: Settings) -> Architecture:
        model, names, ignored, prefixes = super().describe(settings)
        if model.mla.q_rank:
            names = names | {"layers.#.attention.query": "model.layers.#.self_attn.q_b_proj"}
        if settings.get("num_nextn_predict_layers"):  # an extra layer, which only drafts tokens
            ignored += rf"|^model\.layers\.{model.layers}\."
        return Architecture(model, names, ignored, prefixes)
