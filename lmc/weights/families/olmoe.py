"""OLMoE: routed experts, OLMo 2's norm on queries and keys, and perhaps a clamp on them and the values."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import EXPERTS, NO_PADDING, QK_NORMS, LlamaLike, check_routing
from lmc.weights.families.olmo2 import Olmo2
from lmc.weights.huggingface.config_json import Options, Settings, require


@register("family", "olmoe")
class Olmoe(LlamaLike):
    architecture, rank = "OlmoeForCausalLM", 14
    keys = {key: option for key, option in Olmo2.keys.items() if option != "head_size"} | {
        "clip_qkv": "qkv_limit",
        "num_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
        "norm_topk_prob": "moe.normalize",
    }
    defaults = Olmo2.defaults | dict(hidden_size=2048, intermediate_size=2048, num_hidden_layers=16)
    defaults |= dict(num_attention_heads=16, max_position_embeddings=4096, clip_qkv=None)
    defaults |= dict(num_experts=64, num_experts_per_tok=8, norm_topk_prob=False)
    fixed = LlamaLike.fixed | {"qk_norm": True, "qk_norm_all_heads": True, "moe.shared_experts": 0}
    synonyms = {"num_local_experts": "num_experts"}
    names = LlamaLike.names | QK_NORMS | EXPERTS
    whole_heads = True

    def read(self, settings: Settings) -> Options:
        require(settings, head_dim=(settings["hidden_size"] // settings["num_attention_heads"],))
        return check_routing(super().read(settings))

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | NO_PADDING | {"intermediate_size": model.moe.expert_width or model.ffn_width}
