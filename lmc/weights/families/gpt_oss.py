"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases, perhaps in MXFP4."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike, check_routing, layer_types, read_windows, write_windows
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.rope import read_rope
from lmc.weights.huggingface.weight_names import TensorLayout

YARN = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)
ACTIVATIONS = {1.702: "quick_gelu", 1.0: "silu"}  # by the factor within the sigmoid. hidden_act is never read.


@register("family", "gpt_oss")
class GptOss(LlamaLike):
    architecture, rank = "GptOssForCausalLM", 17
    keys = {key: option for key, option in LlamaLike.keys.items() if option != "activation"} | {
        "attention_bias": "attention_bias",
        "swiglu_limit": "glu_limit",
        "num_local_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
    }
    defaults = LlamaLike.defaults | dict(vocab_size=201088, max_position_embeddings=131072, num_hidden_layers=36)
    defaults |= dict(hidden_size=2880, intermediate_size=2880, num_attention_heads=64, num_key_value_heads=8)
    defaults |= dict(head_dim=64, rms_norm_eps=1e-5, rope_theta=150000.0, sliding_window=128, attention_bias=True)
    defaults |= dict(num_local_experts=128, num_experts_per_tok=4, swiglu_alpha=1.702, swiglu_limit=7.0)
    fixed = LlamaLike.fixed | {"attention_sinks": True}
    fixed |= {"moe.shared_experts": 0, "moe.normalize": True, "moe.biases": True}
    synonyms = {"num_experts": "num_local_experts"}
    quantizations = ("mxfp4",)
    names = LlamaLike.names | {
        "layers.#.attention.sinks": "model.layers.#.self_attn.sinks",
        "layers.#.ffn.router": "model.layers.#.mlp.router",
    }
    for part, theirs in (("gate", "gate_up_proj"), ("up", "gate_up_proj"), ("down", "down_proj")):
        for leaf, ending in (("kernel", ""), ("bias", "_bias")):
            names[f"layers.#.ffn.experts.{part}.{leaf}"] = TensorLayout(
                f"model.layers.#.mlp.experts.{theirs}{ending}", interleaved=part != "down", stacked=True
            )
    windows = True

    def read(self, settings: Settings) -> Options:
        require(settings, swiglu_alpha=tuple(ACTIVATIONS))
        options = super().read(settings) | {"activation": ACTIVATIONS[settings["swiglu_alpha"]]}
        return check_routing(options) | {"glu_limit": float(settings["swiglu_limit"])}

    def read_positions(self, settings: Settings) -> Options:
        windows = read_windows(settings["sliding_window"], layer_types(settings, 2), settings["num_hidden_layers"])
        unset = settings.get("rope_parameters") is None
        return windows | read_rope(settings | {"rope_parameters": YARN} if unset else settings)

    def write(self, model: ModelConfig) -> Settings:
        settings = {"rope_scaling": {"rope_type": "default"}} | super().write(model) | write_windows(model)
        return settings | {
            "intermediate_size": model.moe.expert_width or model.ffn_width,
            "swiglu_alpha": 1.0 if model.activation == "silu" else 1.702,
            "swiglu_limit": model.glu_limit or self.defaults["swiglu_limit"],
        }
