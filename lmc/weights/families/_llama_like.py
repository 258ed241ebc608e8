"""What Llama and its descendants share."""

import math

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.family import Family
from lmc.weights.huggingface.rope import FULL, SLIDING, read_rope, write_rope
from lmc.weights.huggingface.weight_names import WeightNames

QK_NORMS: WeightNames = {
    "layers.#.attention.query_norm": "model.layers.#.self_attn.q_norm",
    "layers.#.attention.key_norm": "model.layers.#.self_attn.k_norm",
}
EXPERTS: WeightNames = {
    "layers.#.ffn.router": "model.layers.#.mlp.gate",
    "layers.#.ffn.experts.gate": "model.layers.#.mlp.experts.*.gate_proj",
    "layers.#.ffn.experts.up": "model.layers.#.mlp.experts.*.up_proj",
    "layers.#.ffn.experts.down": "model.layers.#.mlp.experts.*.down_proj",
}
# A family's default id for padding would freeze that token's embedding, or lie outside the table.
NO_PADDING: Settings = {"pad_token_id": None}


class LlamaLike(Family):
    keys = {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_positions",
        "hidden_size": "width",
        "intermediate_size": "ffn_width",
        "num_hidden_layers": "layers",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_size",
        "hidden_act": "activation",
        "rms_norm_eps": "norm_eps",
        "attention_dropout": "attention_dropout",
        "initializer_range": "init_std",
        "tie_word_embeddings": "tie_embeddings",
    }
    common_defaults = dict(hidden_act="silu", rms_norm_eps=1e-6, rope_theta=10000.0, tie_word_embeddings=False)
    common_defaults |= dict(attention_dropout=0.0, initializer_range=0.02)
    defaults = common_defaults | dict(vocab_size=32000, max_position_embeddings=2048, num_hidden_layers=32)
    defaults |= dict(hidden_size=4096, intermediate_size=11008, num_attention_heads=32)
    defaults |= dict(num_key_value_heads=None, head_dim=None)
    fixed = {"norm": "rms", "gated_mlp": True, "bias": False, "dropout": 0.0, "rope.pairing": "halves"}
    names = {
        "embed": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
        "layers.#.attention_norm": "model.layers.#.input_layernorm",
        "layers.#.attention.query": "model.layers.#.self_attn.q_proj",
        "layers.#.attention.key": "model.layers.#.self_attn.k_proj",
        "layers.#.attention.value": "model.layers.#.self_attn.v_proj",
        "layers.#.attention.out": "model.layers.#.self_attn.o_proj",
        "layers.#.ffn_norm": "model.layers.#.post_attention_layernorm",
        "layers.#.ffn.gate": "model.layers.#.mlp.gate_proj",
        "layers.#.ffn.up": "model.layers.#.mlp.up_proj",
        "layers.#.ffn.down": "model.layers.#.mlp.down_proj",
    }
    whole_heads = False  # whether transformers insists that the heads divide the width, as an export then must
    windows = False  # whether its attention reads sliding_window
    latent = False  # whether its attention is MLA, whose scores YaRN also scales

    def read(self, settings: Settings) -> Options:
        if self.whole_heads and settings["hidden_size"] % settings["num_attention_heads"]:
            raise UserError("hidden_size must divide by num_attention_heads.")
        options = super().read(settings) | self.read_positions(settings)
        # In a family without windows, transformers' cache slides although its attention does not.
        if not self.windows and (settings.get("sliding_window") or math.inf) < options["max_positions"]:
            require(settings, sliding_window=())
        return options

    def read_positions(self, settings: Settings) -> Options:
        return read_rope(settings, self.latent)

    def write(self, model: ModelConfig) -> Settings:
        return super().write(model) | write_rope(model.rope, model.mla.scale_factor if self.latent else 1.0)


def read_windows(window: int | None, layer_types: list[str], layers: int) -> Options:
    """For a family in which each layer has the window or not."""
    if len(layer_types) != layers:
        raise UserError(f"layer_types names {len(layer_types)} layers, and num_hidden_layers is {layers}.")
    for kind in layer_types:
        require({"layer_types": kind}, layer_types=(FULL, SLIDING))
    sliding = tuple(layer for layer, kind in enumerate(layer_types) if kind == SLIDING)
    if not (window and sliding):
        return {"window": None}
    return {"window": window, "window_layers": None if len(sliding) == layers else sliding}


def layer_numbers(settings: Settings) -> range:
    """Bounded, since the number is checked only later."""
    return range(min(settings["num_hidden_layers"], 2**16))


def layer_types(settings: Settings, period: int) -> list[str]:
    """Unless the config lists them, the last layer of each period has no window."""
    return settings.get("layer_types") or [SLIDING if (n + 1) % period else FULL for n in layer_numbers(settings)]


def write_windows(model: ModelConfig) -> Settings:
    """These families need a size even if no layer has a window."""
    return {"sliding_window": model.window or model.max_positions, "layer_types": write_layer_types(model)}


def check_routing(options: Options) -> Options:
    """For a family with experts."""
    if not options["moe.experts"]:
        raise UserError("the number of experts is 0.")
    if options["moe.top_k"] == 1 and options["moe.normalize"]:
        raise UserError("num_experts_per_tok is 1, which lmc does not implement: a lone expert's weight is 1.")
    return options


def write_layer_types(model: ModelConfig) -> list[str]:
    return [SLIDING if spec.window else FULL for spec in model.layer_specs()]
