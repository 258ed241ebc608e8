"""Qwen2 and Qwen2.5: Llama with biases in queries, keys and values."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import LlamaLike, layer_numbers, read_windows, write_layer_types
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.rope import FULL, SLIDING


@register("family", "qwen2")
class Qwen2(LlamaLike):
    architecture, rank = "Qwen2ForCausalLM", 4
    defaults = LlamaLike.defaults | dict(vocab_size=151936, intermediate_size=22016, num_key_value_heads=32)
    defaults |= dict(max_position_embeddings=32768, sliding_window=4096, max_window_layers=28)
    fixed = LlamaLike.fixed | {"attention_bias": True, "attention_out_bias": False}
    windows = True

    def read(self, settings: Settings) -> Options:
        window = settings["sliding_window"] if settings.get("use_sliding_window") else None
        layers, first = layer_numbers(settings), settings["max_window_layers"]
        implied = [SLIDING if window and layer >= first else FULL for layer in layers]
        return super().read(settings) | read_windows(window, settings.get("layer_types") or implied, len(layers))

    def write(self, model: ModelConfig) -> Settings:
        # Older versions of transformers read only the number of the first layer with a window.
        first = min(model.window_layers or (), default=0)
        window = {"sliding_window": model.window, "use_sliding_window": bool(model.window), "max_window_layers": first}
        return super().write(model) | window | {"layer_types": write_layer_types(model)}
