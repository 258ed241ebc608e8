"""OLMo 2: norms after each sublayer, and on queries and keys over all heads."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import NO_PADDING, QK_NORMS, LlamaLike
from lmc.weights.huggingface.config_json import Settings


@register("family", "olmo2")
class Olmo2(LlamaLike):
    architecture, rank = "Olmo2ForCausalLM", 12
    keys = LlamaLike.keys | {"attention_bias": "attention_bias"}
    defaults = LlamaLike.defaults | dict(vocab_size=50304, rms_norm_eps=1e-5, attention_bias=False)
    fixed = LlamaLike.fixed | {"qk_norm": True, "qk_norm_all_heads": True, "norm_placement": "post"}
    names = LlamaLike.names | QK_NORMS
    names["layers.#.attention_post_norm"] = "model.layers.#.post_attention_layernorm"
    names["layers.#.ffn_post_norm"] = "model.layers.#.post_feedforward_layernorm"

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | NO_PADDING
