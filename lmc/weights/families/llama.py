"""Llama, and the many models that take its `model_type`."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike
from lmc.weights.huggingface.config_json import Settings


@register("family", "llama")
class Llama(LlamaLike):
    architecture, rank = "LlamaForCausalLM", 2
    keys = LlamaLike.keys | {"mlp_bias": "bias", "attention_bias": "attention_bias"}
    defaults = LlamaLike.defaults | dict(mlp_bias=False, attention_bias=False)
    whole_heads = True

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | {"attention_bias": model.attention_biases(model.bias)[0]}
