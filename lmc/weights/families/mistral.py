"""Mistral: Llama with a sliding window."""

from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike, read_windows
from lmc.weights.huggingface.config_json import Options, Settings


@register("family", "mistral")
class Mistral(LlamaLike):
    architecture, rank = "MistralForCausalLM", 3
    keys = LlamaLike.keys | {"sliding_window": "window"}
    defaults = LlamaLike.defaults | dict(intermediate_size=14336, num_key_value_heads=8)
    defaults |= dict(max_position_embeddings=131072, sliding_window=4096)
    windows = True

    def read(self, settings: Settings) -> Options:
        """With `layer_types`, transformers takes it for a Ministral."""
        options = super().read(settings)
        if settings.get("layer_types"):
            options |= read_windows(options["window"], settings["layer_types"], options["layers"])
        return options
