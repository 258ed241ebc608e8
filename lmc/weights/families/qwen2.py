"""Qwen2 and Qwen2.5: Llama with biases in queries, keys and values."""

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike
from lmc.weights.huggingface.config_json import Options, Settings


@register("family", "qwen2")
class Qwen2(LlamaLike):
    architecture, rank = "Qwen2ForCausalLM", 4
    defaults = LlamaLike.defaults | dict(vocab_size=151936, intermediate_size=22016, num_key_value_heads=32)
    defaults |= dict(max_position_embeddings=32768, sliding_window=4096, max_window_layers=28)
    fixed = LlamaLike.fixed | {"attention_bias": True, "attention_out_bias": False}

    def read(self, settings: Settings) -> Options:
        window = settings["sliding_window"] if settings.get("use_sliding_window") else None
        if settings.get("layer_types"):
            sliding = {kind == "sliding_attention" for kind in settings["layer_types"]}
        else:
            sliding = {layer >= settings["max_window_layers"] for layer in (0, settings["num_hidden_layers"] - 1)}
        if window and len(sliding) > 1:
            raise UserError("use_sliding_window gives only some layers a window, which lmc does not read for qwen2.")
        return super().read(settings) | {"window": window if True in sliding else None}

    def write(self, model: ModelConfig) -> Settings:
        window = {"sliding_window": model.window, "use_sliding_window": bool(model.window), "max_window_layers": 0}
        return super().write(model) | window
