"""SmolLM3: Llama with no RoPE in every fourth layer."""

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.plugins import register
from lmc.weights.families._llama_like import NO_PADDING, layer_numbers, read_windows, write_layer_types
from lmc.weights.families.llama import Llama
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.rope import FULL, SLIDING


@register("family", "smollm3")
class SmolLm3(Llama):
    architecture, rank = "SmolLM3ForCausalLM", 15
    defaults = Llama.defaults | dict(vocab_size=128256, max_position_embeddings=32768, num_hidden_layers=36)
    defaults |= dict(hidden_size=2048, num_attention_heads=16, num_key_value_heads=4, tie_word_embeddings=True)
    defaults |= dict(rope_theta=2e6, no_rope_layer_interval=4, sliding_window=None)
    whole_heads, windows = False, True

    def read(self, settings: Settings) -> Options:
        layers, rotates = layer_numbers(settings), settings.get("no_rope_layers")  # despite its name, 1 means RoPE
        if rotates is None:
            rotates = [(layer + 1) % settings["no_rope_layer_interval"] for layer in layers]
        if len(rotates) < len(layers):
            raise UserError(f"no_rope_layers names {len(rotates)} layers, and num_hidden_layers is {len(layers)}.")
        implied = [SLIDING if settings.get("use_sliding_window") and not rotates[layer] else FULL for layer in layers]
        windows = read_windows(settings["sliding_window"], settings.get("layer_types") or implied, len(layers))
        return super().read(settings) | windows | {"rope_layers": tuple(layer for layer in layers if rotates[layer])}

    def write(self, model: ModelConfig) -> Settings:
        layers = {"no_rope_layers": [int(bool(spec.rope)) for spec in model.layer_specs()]}
        window = {"sliding_window": model.window, "use_sliding_window": bool(model.window)}
        return super().write(model) | NO_PADDING | layers | window | {"layer_types": write_layer_types(model)}
