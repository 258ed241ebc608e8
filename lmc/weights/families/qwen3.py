"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from lmc.plugins import register
from lmc.weights.families._llama_like import QK_NORMS, LlamaLike
from lmc.weights.families.qwen2 import Qwen2


@register("family", "qwen3")
class Qwen3(Qwen2):
    architecture, rank = "Qwen3ForCausalLM", 9
    keys = Qwen2.keys | {"attention_bias": "attention_bias"}
    defaults = Qwen2.defaults | dict(head_dim=128, attention_bias=False)
    fixed = LlamaLike.fixed | {"qk_norm": True}
    names = Qwen2.names | QK_NORMS
