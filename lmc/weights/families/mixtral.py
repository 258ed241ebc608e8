"""Mixtral: Mistral with routed experts."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import check_routing
from lmc.weights.families.mistral import Mistral
from lmc.weights.huggingface.config_json import Options, Settings


@register("family", "mixtral")
class Mixtral(Mistral):
    architecture, rank = "MixtralForCausalLM", 5
    keys = Mistral.keys | {"num_local_experts": "moe.experts", "num_experts_per_tok": "moe.top_k"}
    defaults = Mistral.defaults | dict(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
    defaults |= dict(num_local_experts=8, num_experts_per_tok=2)
    fixed = Mistral.fixed | {"moe.shared_experts": 0, "moe.normalize": True}
    supported = {"layer_types": (), "router_jitter_noise": (0,)}
    synonyms = {"num_experts": "num_local_experts"}
    names = Mistral.names | {
        "layers.#.ffn.router": "model.layers.#.block_sparse_moe.gate",
        "layers.#.ffn.experts.gate": "model.layers.#.block_sparse_moe.experts.*.w1",
        "layers.#.ffn.experts.up": "model.layers.#.block_sparse_moe.experts.*.w3",
        "layers.#.ffn.experts.down": "model.layers.#.block_sparse_moe.experts.*.w2",
    }

    def read(self, settings: Settings) -> Options:
        return check_routing(super().read(settings))

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | {
            "intermediate_size": model.moe.expert_width or model.ffn_width,
            "num_local_experts": max(model.moe.experts, 2),
            "num_experts_per_tok": max(model.moe.chosen, 2),
        }
