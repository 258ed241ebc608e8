"""Ministral: Mistral with the window in only some layers."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import write_layer_types
from lmc.weights.families.mistral import Mistral
from lmc.weights.huggingface.config_json import Settings


@register("family", "ministral")
class Ministral(Mistral):
    architecture, rank = "MinistralForCausalLM", 8

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | {"layer_types": write_layer_types(model)}
