"""Gemma 3: norms before and after each sublayer, scaled embeddings, and a window in five layers of six."""

import logging

from lmc.config import ModelConfig
from lmc.plugins import register
from lmc.weights.families._llama_like import NO_PADDING, QK_NORMS, LlamaLike, layer_types, read_windows, write_windows
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.rope import SLIDING, read_layer_ropes, write_layer_ropes
from lmc.weights.huggingface.weight_names import TensorLayout

log = logging.getLogger(__name__)

LESS_ONE = (lambda theirs: theirs + 1, lambda ours: ours - 1)  # how its gains are stored
NORMS = QK_NORMS | {
    "final_norm": "model.norm",
    "layers.#.attention_norm": "model.layers.#.input_layernorm",
    "layers.#.attention_post_norm": "model.layers.#.post_attention_layernorm",
    "layers.#.ffn_norm": "model.layers.#.pre_feedforward_layernorm",
    "layers.#.ffn_post_norm": "model.layers.#.post_feedforward_layernorm",
}


@register("family", "gemma3_text")
class Gemma3Text(LlamaLike):
    architecture, rank = "Gemma3ForCausalLM", 11
    keys = {key: option for key, option in LlamaLike.keys.items() if option != "activation"}
    keys |= {
        "hidden_activation": "activation",
        "attention_bias": "attention_bias",
        "final_logit_softcapping": "logit_cap",
    }
    defaults = LlamaLike.defaults | dict(vocab_size=262208, max_position_embeddings=131072, num_hidden_layers=26)
    defaults |= dict(hidden_size=2304, intermediate_size=9216, num_attention_heads=8, num_key_value_heads=4)
    defaults |= dict(head_dim=256, query_pre_attn_scalar=256, hidden_activation="gelu_pytorch_tanh")
    defaults |= dict(sliding_window=4096, sliding_window_pattern=6, rope_theta=1e6, rope_local_base_freq=1e4)
    defaults |= dict(tie_word_embeddings=True, attention_bias=False, final_logit_softcapping=None)
    fixed = LlamaLike.fixed | {"qk_norm": True, "norm_placement": "both", "scale_embeddings": True}
    supported = {"use_bidirectional_attention": (False,)}
    names = LlamaLike.names | {ours: TensorLayout(str(theirs), transforms=LESS_ONE) for ours, theirs in NORMS.items()}
    whole_heads = windows = True

    def read(self, settings: Settings) -> Options:
        if settings.get("attn_logit_softcapping"):
            log.warning("The model's attn_logit_softcapping has no effect in Gemma 3, here as in transformers.")
        scalar = settings["query_pre_attn_scalar"]
        return super().read(settings) | {"attention_scale": None if scalar == settings["head_dim"] else scalar**-0.5}

    def read_positions(self, settings: Settings) -> Options:
        types = layer_types(settings, settings["sliding_window_pattern"])
        windows = read_windows(settings["sliding_window"], types, settings["num_hidden_layers"])
        return windows | read_layer_ropes(settings, types, settings["rope_local_base_freq"])

    def write(self, model: ModelConfig) -> Settings:
        settings = super().write(model) | write_windows(model) | write_layer_ropes(model) | NO_PADDING
        scale = model.attention_scale or model.ordinary_head_size**-0.5
        return settings | {
            "hidden_activation": settings["hidden_activation"].replace("gelu_new", "gelu_pytorch_tanh"),
            "query_pre_attn_scalar": max(round(scale**-2), 1),
            "rope_local_base_freq": settings["rope_parameters"][SLIDING]["rope_theta"],
        }
