"""What a model family states, and finding the family of a config.json."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lmc import plugins
from lmc.config import ModelConfig
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Options, Settings, parsing, read_activation, require, write_activation
from lmc.weights.huggingface.lazy_weights import LazyWeights
from lmc.weights.huggingface.weight_names import WeightNames


class Architecture(NamedTuple):
    """What a config.json describes. The last three are as in `Family`."""

    model: ModelConfig
    names: WeightNames
    ignored: str
    prefixes: Mapping[str, tuple[str, ...]]


class Conversion(NamedTuple):
    """A model of ours as a family has it."""

    lacking: list[str]  # the options that the family cannot express; if there are any, the rest is of no use
    settings: Settings = {}  # config.json
    names: WeightNames = {}
    weights: LazyWeights | None = None  # these two only if the family changes them
    tokenizer: Tokenizer | None = None
    files: Mapping[str, Settings] = {}  # further JSON files, by name


class Family:
    """A subclass is registered under its `model_type`. It overrides methods for what these attributes cannot say."""

    architecture = ""  # the class in transformers; without one, no language model is exported as this family
    aliases: tuple[str, ...] = ()  # other values of `model_type`; never inherited
    keys: dict[str, str] = {}  # a key of config.json -> our option, both ways
    defaults: Settings = {}  # what transformers assumes where config.json is silent
    fixed: Options = {}  # our options that are the same in all its models
    supported: dict[str, tuple[Any, ...]] = {}  # a key -> the values that lmc implements; others are refused
    synonyms: dict[str, str] = {}  # another name that transformers takes for a key -> that key, which it overrides
    names: WeightNames
    ignored = r"\.rotary_emb\.inv_freq$"  # a pattern for stored tensors that are not parameters
    prefixes: dict[str, tuple[str, ...]] = {}  # the start of tensors' names -> what some files have in its place
    quantizations: tuple[str, ...] = ()  # each `quant_method` whose weights are unpacked as they are read
    decoder_modules: dict[str, str] = {}  # if read without its tower: the start of modules' names -> that in the whole
    rank: float  # a model is exported as the lowest-ranked family that fits it; by default last, and never inherited

    def read(self, settings: Settings) -> Options:
        require(settings, **self.supported)
        options = dict(self.fixed)
        for key, option in self.keys.items():
            options[option] = read_activation(settings, key) if option == "activation" else settings[key]
        return options

    def write(self, model: ModelConfig) -> Settings:
        """The nearest config. It need not be exact, since an export reads it back to see what was lost."""
        options = resolved_options(model) | {"activation": write_activation(model.activation)}
        return {key: options.get(option) for key, option in self.keys.items()}

    def describe(self, settings: Settings) -> Architecture:
        require(settings, pruned_heads=({},), attention_chunk_size=(), per_layer_config=({},))
        require(settings, add_cross_attention=(False,), is_encoder_decoder=(False,), is_causal=(True,))
        require(settings, transformers_weights=("model.safetensors", "model.safetensors.index.json"))
        overrides = {key: settings[synonym] for synonym, key in self.synonyms.items() if synonym in settings}
        model = ModelConfig().replace(self.read(self.defaults | settings | overrides)).explicit()
        if not (model.vocab_size and model.max_positions):
            raise UserError("it must give the size of the vocabulary and the number of positions.")
        return Architecture(model, self.names, self.ignored, self.prefixes)

    def read_tower(self, settings: Settings) -> Options | None:
        """If its models hold a vision tower: the options of `model.image` for that tower alone."""
        return None

    def write_whole(self, model: ModelConfig) -> Conversion | None:
        """If models with a vision tower can be exported as this family: the nearest, with the names of its modules."""
        return None

    def convert(self, weights: LazyWeights, tokenizer: Tokenizer) -> Conversion | None:
        """The same with its weights, the names that they have in files, and any token that it adds."""
        return None


def resolved_options(model: ModelConfig) -> Options:
    """The model's options, with those whose default follows from others worked out."""
    defaults = {
        "kv_heads": model.kv_heads or model.heads,
        "head_size": model.ordinary_head_size,
        "attention_bias": model.attention_biases(model.bias)[0],
        "attention_dropout": model.attention_dropout_rate,
        "embedding_dropout": model.dropout if model.embedding_dropout is None else model.embedding_dropout,
        "moe.top_k": model.moe.chosen,
        "moe.normalize": model.moe.normalizes,
        "moe.expert_width": model.moe.expert_width or model.ffn_width,
    }
    return model.explicit().flat() | model.plugin_values() | defaults


def families() -> dict[str, Family]:
    """By each `model_type` that they read, in order of rank."""
    ranked = sorted(plugins.everything("family").items(), key=lambda item: vars(item[1]).get("rank", math.inf))
    return {model_type: family() for name, family in ranked for model_type in (name, *vars(family).get("aliases", ()))}


def find_family(settings: Settings) -> Family:
    known, model_type = families(), str(settings.get("model_type"))
    if model_type not in known:
        raise UserError(
            f'model_type is "{model_type[:80]}", which lmc does not implement (only {", ".join(known)}). '
            "If a plug-in does, install its package or give --plugin FILE.py."
        )
    quantization = settings.get("quantization_config")
    if not (isinstance(quantization, dict) and quantization.get("quant_method") in known[model_type].quantizations):
        require(settings, quantization_config=())
    return known[model_type]


def decoder_modules(model_type: str | None) -> dict[str, str]:
    """PEFT adapts the whole of a model whose tower lmc leaves out, and so has longer names for the decoder."""
    return families().get(str(model_type), Family()).decoder_modules


def read_config(settings: Settings, where: str) -> Architecture:
    with parsing(f"The config of {where}"):
        return find_family(settings).describe(settings)
