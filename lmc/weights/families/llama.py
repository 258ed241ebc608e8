"""Llama, and the many models that take its `model_type`."""

from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike


@register("family", "llama")
class Llama(LlamaLike):
    architecture, rank = "LlamaForCausalLM", 2
    keys = LlamaLike.keys | {"mlp_bias": "bias", "attention_bias": "attention_bias"}
    defaults = LlamaLike.defaults | dict(mlp_bias=False, attention_bias=False)
    whole_heads = True
