"""OLMo 3: OLMo 2 with a window in three layers of four, whose RoPE does not stretch."""

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import layer_types, read_windows, write_windows
from lmc.weights.families.olmo2 import Olmo2
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.rope import read_layer_ropes, write_layer_ropes

ROPE_BASE = 500000.0


@register("family", "olmo3")
class Olmo3(Olmo2):
    architecture, rank = "Olmo3ForCausalLM", 13
    defaults = Olmo2.defaults | dict(rope_theta=ROPE_BASE, sliding_window=4096)
    windows = True

    def read_positions(self, settings: Settings) -> Options:
        """As in transformers, `rope_theta` does not reach the layers with a window."""
        types = layer_types(settings, period=4)
        windows = read_windows(settings["sliding_window"], types, settings["num_hidden_layers"])
        return windows | read_layer_ropes(settings, types, ROPE_BASE)

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | write_windows(model) | write_layer_ropes(model)
