"""GPT-NeoX and Pythia: parallel branches, and RoPE on part of each head."""

import math

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.plugins import register
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.family import Family
from lmc.weights.huggingface.rope import PARTIAL, read_rope, write_rope
from lmc.weights.huggingface.weight_names import TensorLayout

FUSED = TensorLayout("gpt_neox.layers.#.attention.query_key_value", by_head=True)


@register("family", "gpt_neox")
class GptNeox(Family):
    architecture, rank = "GPTNeoXForCausalLM", 16
    keys = {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_positions",
        "hidden_size": "width",
        "intermediate_size": "ffn_width",
        "num_hidden_layers": "layers",
        "num_attention_heads": "heads",
        "hidden_act": "activation",
        "layer_norm_eps": "norm_eps",
        "use_parallel_residual": "parallel_branches",
        "attention_bias": "attention_bias",
        "hidden_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "initializer_range": "init_std",
        "tie_word_embeddings": "tie_embeddings",
    }
    defaults = dict(vocab_size=50432, max_position_embeddings=2048, hidden_size=6144, intermediate_size=24576)
    defaults |= dict(num_hidden_layers=44, num_attention_heads=64, hidden_act="gelu", layer_norm_eps=1e-5)
    defaults |= dict(use_parallel_residual=True, attention_bias=True, hidden_dropout=0.0, attention_dropout=0.0)
    defaults |= dict(initializer_range=0.02, tie_word_embeddings=False, rotary_pct=0.25, rotary_emb_base=10000.0)
    fixed = {"rope.pairing": "halves"}
    supported = {"sliding_window": ()}
    ignored = rf"{Family.ignored}|\.attention\.(masked_)?bias$"
    prefixes = {"embed_out": ("lm_head",)}
    names = {
        "embed": "gpt_neox.embed_in",
        "final_norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
        "layers.#.attention_norm": "gpt_neox.layers.#.input_layernorm",
        "layers.#.attention.query": FUSED,
        "layers.#.attention.key": FUSED,
        "layers.#.attention.value": FUSED,
        "layers.#.attention.out": "gpt_neox.layers.#.attention.dense",
        "layers.#.ffn_norm": "gpt_neox.layers.#.post_attention_layernorm",
        "layers.#.ffn.up": "gpt_neox.layers.#.mlp.dense_h_to_4h",
        "layers.#.ffn.down": "gpt_neox.layers.#.mlp.dense_4h_to_h",
    }

    def read(self, settings: Settings) -> Options:
        """transformers passes over a `rope_theta` or a `partial_rotary_factor` outside the RoPE's own keys."""
        size = settings["hidden_size"] // settings["num_attention_heads"]
        require(settings, head_dim=(size,))
        rope = {"rope_theta": settings["rotary_emb_base"], PARTIAL: settings["rotary_pct"]}
        rope |= settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        # Proportional RoPE pairs up the whole head, and reads the share itself.
        share = 1 if rope.get("rope_type", rope.get("type")) == "proportional" else rope.pop(PARTIAL)
        rotated = int(size * share)
        if rotated % 2 or not 0 <= rotated <= size:
            raise UserError(f"rotary_pct, or {PARTIAL}, would rotate {rotated} of a head's {size} values in pairs.")
        options = super().read(settings) | read_rope(settings | {PARTIAL: None, "rope_scaling": rope})
        return options | ({"rope.dim": rotated % size} if rotated else {"rope_layers": ()})

    def write(self, model: ModelConfig) -> Settings:
        size, rope = model.ordinary_head_size, write_rope(model.rope)
        rotated = 0 if model.rope_layers == () else model.rope.dim or size
        share = rotated / size
        if int(size * share) < rotated:  # transformers rounds down
            share = math.nextafter(share, 1)
        return super().write(model) | {"rotary_emb_base": rope.pop("rope_theta"), "rotary_pct": share} | rope
