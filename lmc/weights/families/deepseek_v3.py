"""DeepSeek-V3: V2 with experts that are scored with a sigmoid and a balancing bias."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families.deepseek_v2 import DeepseekV2
from lmc.weights.huggingface.config_json import Options, Settings


@register("family", "deepseek_v3")
class DeepseekV3(DeepseekV2):
    architecture, rank = "DeepseekV3ForCausalLM", 7
    defaults = DeepseekV2.defaults | dict(vocab_size=129280, max_position_embeddings=4096, num_hidden_layers=61)
    defaults |= dict(hidden_size=7168, intermediate_size=18432, num_attention_heads=128, first_k_dense_replace=3)
    defaults |= dict(n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048)
    defaults |= dict(n_group=8, topk_group=4, routed_scaling_factor=2.5, norm_topk_prob=True)
    synonyms = {"num_local_experts": "n_routed_experts"}
    whole_heads = False
    router, smallest_group = "sigmoid", 2  # it ranks a group by its best two experts
    supported_routing = {"topk_method": ("noaux_tc",)}

    def read(self, settings: Settings) -> Options:
        pairing = "adjacent" if settings.get("rope_interleave", True) else "halves"
        return super().read(settings) | {"rope.pairing": pairing}

    def write(self, model: ModelConfig) -> Settings:
        routing = {"norm_topk_prob": model.moe.normalizes, "topk_method": "noaux_tc"}
        return super().write(model) | routing | {"rope_interleave": model.rope.pairing == "adjacent"}
