"""LLaVA, in and out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lmc.config import ModelConfig
from lmc.config.media import AudioConfig, ImageConfig, VideoConfig
from lmc.data.tokenizers import Tokenizer
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.plugins import register
from lmc.weights.families._vision_language import VisionLanguage
from lmc.weights.huggingface.config_json import Options, Settings, read_activation, require, write_activation
from lmc.weights.huggingface.encoders import FILTERS, SIZES, read_tower
from lmc.weights.huggingface.family import Conversion, find_counterpart, read_config
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights

PLACEHOLDER = "<image>"
TOWER_TYPES = {"clip": "clip_vision_model", "siglip": "siglip_vision_model", "dinov2": "dinov2"}
DEFAULT_TOWER = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16)
DEFAULT_TOWER |= dict(image_size=336, patch_size=14)


@register("family", "llava")
class Llava(VisionLanguage):
    names = {
        "image.projector.hidden": "multi_modal_projector.linear_1",
        "image.projector.output": "multi_modal_projector.linear_2",
    }
    decoder_prefixes = {"": "language_model."}
    tower_prefixes = dict.fromkeys(("clip", "siglip"), "vision_tower.vision_model.") | {"dinov2": "vision_tower."}
    # Those of the published LLaVAs, and what versions of transformers write in their place.
    prefixes = {
        "language_model.model.": ("model.language_model.", "language_model."),
        "language_model.lm_head": ("lm_head",),
        "vision_tower.vision_model.": ("model.vision_tower.vision_model.", "model.vision_tower.", "vision_tower."),
        "multi_modal_projector.": ("model.multi_modal_projector.",),
    }

    def read_tower(self, settings: Settings) -> Options:
        tower = {"model_type": "clip_vision_model"} | (settings.get("vision_config") or DEFAULT_TOWER)
        image = read_tower(tower, settings["image_processor"])
        layer = settings.get("vision_feature_layer", -2)
        strategy = settings.get("vision_feature_select_strategy") or "default"
        if not isinstance(layer, int):
            require(settings, vision_feature_layer=())
        if image["encoder.kind"] in ("siglip", "radio"):  # where "default" drops a patch, or one class token of many
            require({"vision_feature_select_strategy": strategy}, vision_feature_select_strategy=("full",))
        return image | {"encoder.feature_layer": layer, "encoder.drop_class_tokens": strategy != "full"}

    def read_parts(self, settings: Settings) -> tuple[Settings, Options]:
        require(settings["image_processor"], do_pad=(False,))
        require(settings.get("vision_config") or {}, model_type=tuple(TOWER_TYPES.values()))
        tied = {"tie_word_embeddings": True} if settings.get("tie_word_embeddings") else {}
        image = self.read_tower(settings)
        activation = read_activation({"projector_hidden_act": "gelu"} | settings, "projector_hidden_act")
        image |= {"projector.activation": activation, "projector.bias": settings.get("multimodal_projector_bias", True)}
        return {"model_type": "llama"} | (settings.get("text_config") or {}) | tied, image

    def convert(self, weights: LazyWeights, tokenizer: Tokenizer) -> Conversion:
        """transformers looks the placeholder up, so a vocabulary that lacks it gains a token, with the average row."""
        model, image, tower = weights.model, weights.model.image, weights.model.image.encoders[0]
        marked = tokenizer.with_tokens([PLACEHOLDER])
        rows = max(model.vocab_size or 0, marked.vocab_size)
        no_media = {"image": ImageConfig(), "video": VideoConfig(), "audio": AudioConfig()}
        lacking, text, *_ = find_counterpart(model.model_copy(update=no_media | {"vocab_size": rows}))
        if model.audio.on:
            lacking.append("model.audio")
        if tower.kind not in TOWER_TYPES:
            lacking.append(f"model.image.encoder.kind {tower.kind}")
        if lacking:
            return Conversion(lacking)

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
        read = read_config(settings | {"image_processor": files["preprocessor_config.json"]}, "llava")
        ours, theirs = _behaviour(model), _behaviour(read.model)
        lacking = [f"model.image.{name} {value}" for name, value in ours.items() if value != theirs[name]]
        # transformers' CLIP ends in a norm that LLaVA never applies, and reports it if the files lack it.
        complete = _completed(weights, read.model.replace({"image.encoder.final_norm": True}))
        return Conversion(lacking, settings, read.names, complete, marked, files)


def _write_tower(image: ImageConfig, tower: Any) -> Settings:
    settings = {theirs: getattr(tower, ours) for theirs, ours in SIZES.items()} | {
        "model_type": TOWER_TYPES[tower.kind],
        "image_size": image.height,
        "patch_size": tower.patch,
        "hidden_act": write_activation(tower.activation),
        "layer_norm_eps": tower.norm_eps,
    }
    if tower.kind == "dinov2":  # transformers resizes its positions to the tiles
        settings |= {"image_size": (tower.position_grid or image.patches(tower)[0]) * tower.patch}
        settings |= {"mlp_ratio": max(tower.ffn_width // tower.width, 1), "qkv_bias": tower.qkv_bias}
        return settings | {"use_mask_token": False}
    settings["intermediate_size"] = tower.ffn_width
    return settings | ({"vision_use_head": False} if tower.kind == "siglip" else {})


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


def _completed(weights: LazyWeights, model: ModelConfig) -> LazyWeights:
    """With a row for the placeholder, and the initial value of each parameter that only `model` has."""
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

    return LazyWeights(model, weights.adapter, wanted, fetch)
