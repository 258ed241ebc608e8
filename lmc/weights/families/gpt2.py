"""GPT-2."""

from lmc.plugins import register
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.family import Family
from lmc.weights.huggingface.weight_names import TensorLayout

FUSED = TensorLayout("transformer.h.#.attn.c_attn", inputs_first=True)


@register("family", "gpt2")
class Gpt2(Family):
    architecture, rank = "GPT2LMHeadModel", 1
    keys = {
        "vocab_size": "vocab_size",
        "n_positions": "max_positions",
        "n_embd": "width",
        "n_layer": "layers",
        "n_head": "heads",
        "n_inner": "ffn_width",
        "activation_function": "activation",
        "layer_norm_epsilon": "norm_eps",
        "resid_pdrop": "dropout",
        "attn_pdrop": "attention_dropout",
        "embd_pdrop": "embedding_dropout",
        "initializer_range": "init_std",
        "tie_word_embeddings": "tie_embeddings",
    }
    defaults = dict(vocab_size=50257, n_positions=1024, n_embd=768, n_layer=12, n_head=12, n_inner=None)
    defaults |= dict(resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1, initializer_range=0.02)
    defaults |= dict(activation_function="gelu_new", layer_norm_epsilon=1e-5, tie_word_embeddings=True)
    fixed = {"positions": "learned"}
    supported = {"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,), "sliding_window": ()}
    synonyms = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    ignored = r"\.attn\.(masked_)?bias$"
    names = {
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
        "layers.#.attention_norm": "transformer.h.#.ln_1",
        "layers.#.attention.query": FUSED,
        "layers.#.attention.key": FUSED,
        "layers.#.attention.value": FUSED,
        "layers.#.attention.out": TensorLayout("transformer.h.#.attn.c_proj", inputs_first=True),
        "layers.#.ffn_norm": "transformer.h.#.ln_2",
        "layers.#.ffn.up": TensorLayout("transformer.h.#.mlp.c_fc", inputs_first=True),
        "layers.#.ffn.down": TensorLayout("transformer.h.#.mlp.c_proj", inputs_first=True),
    }

    def read(self, settings: Settings) -> Options:
        return super().read(settings) | {"ffn_width": settings["n_inner"] or 4 * settings["n_embd"]}
