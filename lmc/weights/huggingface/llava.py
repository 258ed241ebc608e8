"""Whole vision-language models: LLaVA in and out, and SmolVLM in. Each is a decoder's family with a tower beside it."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from lmc.config import ModelConfig
from lmc.config.media import AudioConfig, ImageConfig, VideoConfig
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.weights.huggingface.config_json import Options, Settings, read_activation, reading, require, write_activation
from lmc.weights.huggingface.counterparts import find_counterpart
from lmc.weights.huggingface.encoders import FILTERS, SIZES, UNUSED, read_llava_features, read_tower, tower_table
from lmc.weights.huggingface.families import FAMILIES, Family, read_config
from lmc.weights.huggingface.lazy_weights import Arrays, Weights
from lmc.weights.huggingface.tables import Table, counterpart, renamed

MODEL_TYPES = ("llava", "idefics3", "smolvlm")
PLACEHOLDER, TOWER = "<image>", "image.encoders.0"
TOWER_TYPES = {"clip": "clip_vision_model", "siglip": "siglip_vision_model", "dinov2": "dinov2"}
# The tower of a LLaVA whose config names none.
DEFAULT_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
DEFAULT_TOWER |= {"image_size": 336, "patch_size": 14}
# The prefixes of the published LLaVAs, and those that versions of transformers write in their place.
SPELLINGS = {
    "language_model.model.": ("model.language_model.", "language_model."),
    "language_model.lm_head": ("lm_head",),
    "vision_tower.vision_model.": ("model.vision_tower.vision_model.", "model.vision_tower.", "vision_tower."),
    "multi_modal_projector.": ("model.multi_modal_projector.",),
}


def read_whole(settings: Settings, preprocessor: Settings, where: str) -> tuple[Family, ModelConfig]:
    """Like `read_config`, for a model with a tower."""
    with reading(f"The config of {where}"):
        require(settings, quantization_config=())
        text = {"model_type": "llama"} | (settings.get("text_config") or {})
        if settings.get("tie_word_embeddings") or settings["model_type"] != "llava":
            text["tie_word_embeddings"] = bool(settings.get("tie_word_embeddings"))
        image = (_read_llava if settings["model_type"] == "llava" else _read_smolvlm)(settings, preprocessor)
        ImageConfig().replace(image).check("its tower")
    family, decoder = read_config(text, where)
    table = _llava_table if settings["model_type"] == "llava" else _smolvlm_table
    ignored = rf"{family.ignored}|vision_(tower|model)\.(.*\.)?({UNUSED}|post_layernorm\.)"
    whole = family._replace(table=lambda model: table(family.table(model), model), ignored=ignored)
    return whole, decoder.replace({f"image.{name}": value for name, value in image.items()})


def _read_llava(settings: Settings, preprocessor: Settings) -> Options:
    require(preprocessor, do_pad=(False,))
    tower = {"model_type": "clip_vision_model"} | (settings.get("vision_config") or DEFAULT_TOWER)
    require(tower, model_type=tuple(TOWER_TYPES.values()))
    activation = read_activation({"projector_hidden_act": "gelu"} | settings, "projector_hidden_act")
    projector = {"projector.activation": activation, "projector.bias": settings.get("multimodal_projector_bias", True)}
    return read_llava_features(settings, read_tower(tower, preprocessor)) | projector


def _read_smolvlm(settings: Settings, preprocessor: Settings) -> Options:
    image = read_tower((settings.get("vision_config") or {}) | {"model_type": "idefics3_vision"}, preprocessor)
    side = image["height"]
    require(preprocessor, max_image_size=({"longest_edge": side},), do_resize=(True,))
    image |= {"pixel_shuffle": settings.get("scale_factor", 2), "projector.kind": "affine", "projector.bias": False}
    image |= {"wrapper": "smolvlm", "resample": FILTERS[preprocessor.get("resample") or 1]}
    if not preprocessor.get("do_image_splitting", True):
        return image
    across, rest = divmod(preprocessor.get("size", {}).get("longest_edge", 4 * side), side)
    if rest:
        raise UserError(f"its image processor's longest_edge must be a whole number of tiles, which are {side} wide.")
    return image | {"tiling": "smolvlm", "max_tiles": across**2, "thumbnail": True}


def _tower_table(model: ModelConfig, prefix: str) -> Table:
    """With every layer spelt out, since # would also stand for the number of the encoder."""
    tower = model.image.encoders[0]
    own = renamed(tower_table(tower), lambda name: prefix + name)
    names = {key.replace("#", str(layer)) for key in own for layer in range(tower.layers)}
    return {f"{TOWER}.{name}": entry for name in sorted(names) if (entry := counterpart(own, name))}


def _llava_table(decoder: Table, model: ModelConfig) -> Table:
    prefix = "vision_tower." if model.image.encoder.kind == "dinov2" else "vision_tower.vision_model."
    return {
        **renamed(decoder, lambda name: f"language_model.{name}"),
        **_tower_table(model, prefix),
        "image.projector.hidden": "multi_modal_projector.linear_1",
        "image.projector.output": "multi_modal_projector.linear_2",
    }


def _smolvlm_table(decoder: Table, model: ModelConfig) -> Table:
    return {
        **renamed(decoder, lambda name: name.replace("model.", "model.text_model.", 1)),
        **_tower_table(model, "model.vision_model."),
        "image.projector.output": "model.connector.modality_projection.proj",
    }


def respelt(table: Table, held: Collection[str]) -> Table:
    """A LLaVA's table with the prefixes that the files use. Any other table stays as it is."""
    used = {
        usual: next((prefix for prefix in (usual, *others) if any(name.startswith(prefix) for name in held)), usual)
        for usual, others in SPELLINGS.items()
    }
    return renamed(table, lambda name: next((used[p] + name[len(p) :] for p in used if name.startswith(p)), name))


class Llava(NamedTuple):
    """A model of ours as transformers' LLaVA has it."""

    lacking: list[str]  # the options that it cannot express; unless there are none, the rest is of no use
    settings: Settings
    table: Table
    weights: Weights
    tokenizer: Tokenizer
    files: dict[str, Settings]  # the processor's


def as_llava(weights: Weights, tokenizer: Tokenizer) -> Llava:
    """transformers looks the placeholder up, so a vocabulary that lacks it gains a token, with the average row."""
    model, image, tower = weights.model, weights.model.image, weights.model.image.encoders[0]
    marked = tokenizer.with_tokens([PLACEHOLDER])
    rows = max(model.vocab_size or 0, marked.vocab_size)
    parts = {"image": ImageConfig(), "video": VideoConfig(), "audio": AudioConfig()}
    text, lacking = find_counterpart(model.model_copy(update=parts | {"vocab_size": rows}))
    lacking += ["model.audio"] * model.audio.on
    if lacking or tower.kind not in TOWER_TYPES:
        lacking += [f"model.image.encoder.kind {tower.kind}"] * (tower.kind not in TOWER_TYPES)
        return Llava(lacking, {}, {}, weights, tokenizer, {})

    strategy = "default" if tower.drop_class_tokens else "full"
    settings = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": text,
        "vision_config": _write_tower(image, tower),
        "image_token_index": marked.specials[PLACEHOLDER],
        "image_seq_length": image.tokens(),
        "vision_feature_layer": -1 if tower.feature_layer is None else tower.feature_layer,
        "vision_feature_select_strategy": strategy,
        "projector_hidden_act": write_activation(image.projector.activation),
        "multimodal_projector_bias": image.projector.bias,
        "tie_word_embeddings": model.tie_embeddings,
    }
    processor = {"processor_class": "LlavaProcessor", "image_token": PLACEHOLDER, "patch_size": tower.patch}
    processor |= {"vision_feature_select_strategy": strategy, "num_additional_image_tokens": tower.class_tokens}
    files = {"processor_config.json": processor, "preprocessor_config.json": _write_preprocessor(image, tower)}
    read = read_whole(settings, files["preprocessor_config.json"], "llava")[1]
    ours, theirs = _behaviour(model), _behaviour(read)
    lacking = [f"model.image.{name} {value}" for name, value in ours.items() if value != theirs[name]]
    # transformers' CLIP ends in a norm that LLaVA never applies, and reports it if the files lack it.
    complete = read.replace({"image.encoder.final_norm": True})
    table = _llava_table(FAMILIES[text["model_type"]].table(read), read)
    return Llava(lacking, settings, table, _completed(weights, complete), tokenizer if lacking else marked, files)


def _write_tower(image: ImageConfig, tower: Any) -> Settings:
    settings = {theirs: getattr(tower, ours) for theirs, ours in SIZES.items()} | {
        "model_type": TOWER_TYPES[tower.kind],
        "image_size": image.height,
        "patch_size": tower.patch,
        "hidden_act": write_activation(tower.activation),
        "layer_norm_eps": tower.norm_eps,
    }
    if tower.kind == "dinov2":  # the one that resizes its positions unasked
        settings |= {"image_size": (tower.position_grid or image.patches(tower)[0]) * tower.patch}
        settings |= {"mlp_ratio": max(tower.ffn_width // tower.width, 1), "qkv_bias": tower.qkv_bias}
        return settings | {"use_mask_token": False}
    return (
        settings
        | {"intermediate_size": tower.ffn_width}
        | ({"vision_use_head": False} if tower.kind == "siglip" else {})
    )


def _write_preprocessor(image: ImageConfig, tower: Any) -> Settings:
    square, crops = {"height": image.height, "width": image.height}, image.resize == "crop"
    return {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": image.height} if crops else square,
        "do_center_crop": crops,
        "crop_size": square,
        "resample": next(number for number, name in FILTERS.items() if name == image.resample),
        "image_mean": list(tower.mean),
        "image_std": list(tower.std),
    }


def _behaviour(model: ModelConfig) -> dict[str, Any]:
    """The options that decide what the decoder sees of a picture, with defaults worked out."""
    image, tower = model.image, model.image.encoders[0]
    values = image.flat() | image.spelt_out() | {"width": image.shape[1], "more_encoders": len(image.more_encoders)}
    values |= {
        "encoder.position_grid": tower.position_grid or image.patches(tower)[0],
        "encoder.feature_layer": None if tower.feature_layer is None and tower.final_norm else tower.depth,
        "projector.width": image.projector.width or model.width,
    }
    training = ("encoder.dropout", "encoder.position_jitter")
    return {name: value for name, value in values.items() if name not in training}


def _completed(weights: Weights, model: ModelConfig) -> Weights:
    wanted = specs(Decoder(model))

    def fetch(names: Iterable[str]) -> Arrays:
        names = set(names)
        arrays = weights.fetch(names & weights.specs.keys())
        for name in names:
            shape, held = wanted[name].shape, arrays.get(name)
            if held is None:
                arrays[name] = np.full(shape, wanted[name].init[1], np.float32)
            elif held.shape != shape:
                arrays[name] = np.concatenate([held, held.mean(0, keepdims=True)])
        return arrays

    return Weights(model, weights.adapter, wanted, fetch)
