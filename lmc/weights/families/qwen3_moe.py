"""Qwen3-MoE: Qwen3 with routed experts, in all layers or in some."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import EXPERTS, LlamaLike, check_routing, layer_numbers
from lmc.weights.families.qwen3 import Qwen3
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.rope import FULL, SLIDING


@register("family", "qwen3_moe")
class Qwen3Moe(LlamaLike):
    architecture, rank = "Qwen3MoeForCausalLM", 10
    keys = Qwen3.keys | {
        "num_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
        "moe_intermediate_size": "moe.expert_width",
        "norm_topk_prob": "moe.normalize",
    }
    defaults = Qwen3.defaults | dict(hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, head_dim=None)
    defaults |= dict(num_key_value_heads=4, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    defaults |= dict(norm_topk_prob=False, decoder_sparse_step=1)
    fixed = Qwen3.fixed | {"moe.shared_experts": 0}
    synonyms = {"num_local_experts": "num_experts"}
    names = Qwen3.names | EXPERTS
    windows = True

    def read(self, settings: Settings) -> Options:
        """Unlike Qwen3, it has the window in all layers or in none."""
        window = settings["sliding_window"] if settings.get("use_sliding_window") else None
        layers = layer_numbers(settings)
        require(settings, layer_types=([SLIDING if window else FULL] * len(layers),))
        options = super().read(settings) | {"window": window}
        dense, step = settings.get("mlp_only_layers") or (), settings["decoder_sparse_step"]
        routed = tuple(layer for layer in layers if layer not in dense and (layer + 1) % step == 0)
        if not (routed and settings["num_experts"]):
            return {name: value for name, value in options.items() if not name.startswith("moe.")}
        return check_routing(options) | {"moe.layers": None if len(routed) == len(layers) else routed}

    def write(self, model: ModelConfig) -> Settings:
        dense = sorted(set(range(model.layers)) - set(model.moe_layers))
        window = {"sliding_window": model.window, "use_sliding_window": bool(model.window)}
        return super().write(model) | window | {"mlp_only_layers": dense}
