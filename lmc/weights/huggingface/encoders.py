"""Vision towers and Whisper's encoder: their configs and weight names, alone or inside a larger model."""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from lmc.config import ComputeConfig
from lmc.config.media import AudioConfig, ImageConfig, Modality
from lmc.model.audio import WhisperEncoder
from lmc.model.parameters import Params, Spec, specs
from lmc.model.vision import VisionTower
from lmc.weights.huggingface.config_json import Options, Settings, parsing, read_activation, require
from lmc.weights.huggingface.family import families
from lmc.weights.huggingface.files import Folder
from lmc.weights.huggingface.safetensors_io import Tensors
from lmc.weights.huggingface.weight_names import (
    TensorLayout,
    WeightNames,
    links,
    place,
    reader,
    weight_name,
    with_prefixes,
)
from lmc.weights.source import Abstract

SIZES = {"num_hidden_layers": "layers", "hidden_size": "width", "num_attention_heads": "heads"}
FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
SELF_ATTN = tuple(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
# Tensors that have no part in an encoder's features. CLIP's last norm serves only its pooled output.
UNUSED = r"\b(head\..*|position_ids|mask_token|summary_idxs|(input_conditioner|video_embedder|post_layernorm)\..*)$"
UNUSED_IN_TOWER = rf"vision_(tower|model)\.(.*\.)?{UNUSED}"  # the same, within a vision-language model

# What transformers assumes where config.json is silent.
_BASE = {"num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_BASE |= {"image_size": 224, "patch_size": 16}
_CLIP = _BASE | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_DINO = _BASE | {"patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6, "mlp_ratio": 4, "qkv_bias": True}
_INTERN = _DINO | {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
_RADIO = _DINO | {"num_hidden_layers": 32, "hidden_size": 1280, "num_attention_heads": 16, "patch_size": 16}
TOWERS: dict[str, tuple[str, Settings]] = {  # model_type -> our kind, and those defaults. A family may add its own.
    **dict.fromkeys(("clip_vision_model", "clip"), ("clip", _CLIP)),
    **dict.fromkeys(("siglip_vision_model", "siglip"), ("siglip", SIGLIP)),
    "dinov2": ("dinov2", _DINO),
    "internvl_vision": ("internvit", _INTERN | {"image_size": 448}),
    "radio": ("radio", _RADIO | {"max_img_size": 2048, "num_cls_tokens": 3, "num_registers": 7}),
}


def read_tower(settings: Settings, preprocessor: Settings) -> Options:
    """Options of `model.image`, from a tower's config and its image processor's."""
    require({"model_type": str(settings.get("model_type"))}, model_type=tuple(TOWERS))
    kind, defaults = TOWERS[settings["model_type"]]
    settings = defaults | settings
    require(settings, num_channels=(3,), use_swiglu_ffn=(False,), use_absolute_position_embeddings=(True,))
    side, patch = _square(settings, "image_size"), _square(settings, "patch_size")
    tower = {ours: settings[theirs] for theirs, ours in SIZES.items()} | {
        "kind": kind,
        "ffn_width": settings["intermediate_size"],
        "patch": patch,
        "position_grid": side // patch,
        "activation": read_activation(settings, "hidden_act"),
        "norm_eps": settings["layer_norm_eps"],
    }
    if kind in ("dinov2", "radio"):
        tower |= {"ffn_width": int(settings["hidden_size"] * settings["mlp_ratio"]), "qkv_bias": settings["qkv_bias"]}
    if kind == "internvit":
        rms = settings.get("norm_type") == "rms_norm"
        require(settings, use_mean_pooling=(True,) if rms else (True, False))
        tower |= {"norm": "rms" if rms else "layer", "final_norm": not settings.get("use_mean_pooling", True)}
        tower |= {"qkv_bias": settings.get("attention_bias", False), "qk_norm": settings.get("use_qk_norm", False)}
    if kind == "radio":  # which normalises its own input
        tower |= {"position_grid": settings["max_img_size"] // patch, "position_resize": "bilinear"}
        tower |= {"class_tokens": settings["num_cls_tokens"] + settings["num_registers"], "position_jitter": False}
        tower |= {"layer_scale": True, "mean": settings.get("norm_mean"), "std": settings.get("norm_std")}
    elif preprocessor.get("do_normalize", True):
        tower |= {"mean": preprocessor.get("image_mean"), "std": preprocessor.get("image_std")}
    else:
        tower |= {"mean": (0.0,) * 3, "std": (1.0,) * 3}

    require(preprocessor, resample=tuple(FILTERS), do_rescale=(True,), rescale_factor=(1 / 255,))
    crops = bool(preprocessor.get("do_center_crop"))
    size = preprocessor.get("crop_size" if crops else "size")
    size = size if isinstance(size, dict) else {"height": size}
    height = size.get("height") or side
    scaled = preprocessor.get("size") if crops else None  # the shorter side, before the centre is cut out
    scaled = scaled.get("shortest_edge") if isinstance(scaled, dict) else scaled
    return {f"encoder.{name}": value for name, value in tower.items()} | {
        "height": height,
        "width": None if size.get("width") == height else size.get("width"),
        "resize": "crop" if crops else "stretch",
        "crop_share": min(height, size.get("width") or height) / scaled if scaled else 1.0,
        "resample": FILTERS[preprocessor.get("resample") or 3],
    }


def _square(settings: Settings, name: str) -> int:
    side = settings[name][0] if isinstance(settings[name], list) else settings[name]
    require(settings, **{name: (side, [side, side])})
    return side


def _read_whisper(settings: Settings) -> Options:
    """Options of `model.audio`."""
    require({"model_type": str(settings.get("model_type"))}, model_type=("whisper",))
    require(settings, activation_function=("gelu",))
    positions = settings.get("max_source_positions", 1500)
    return {
        "encoder.kind": "whisper",
        "encoder.layers": settings.get("encoder_layers", 4),
        "encoder.width": settings.get("d_model", 384),
        "encoder.heads": settings.get("encoder_attention_heads", 6),
        "encoder.ffn_width": settings.get("encoder_ffn_dim", 1536),
        "encoder.positions": positions,
        "mels": settings.get("num_mel_bins", 80),
        "seconds": min(positions / 50, 30),
    }


def _blocks(prefix: str, attention: tuple[str, ...], norms: tuple[str, str], **more: str) -> WeightNames:
    """`attention` names the query, key, value and output projections."""
    projections = ("attention.query", "attention.key", "attention.value", "attention.out")
    block = dict(zip(projections, attention, strict=True))
    block |= {"attention_norm": norms[0], "ffn_norm": norms[1], "ffn.up": "mlp.fc1", "ffn.down": "mlp.fc2"} | more
    return {f"blocks.#.{ours}": f"{prefix}.#.{theirs}" for ours, theirs in block.items()}


def tower_names(tower: Any) -> WeightNames:
    """For a filled `VisionConfig` with a `position_grid`. Our names are the tower's own, without a prefix."""
    width, cells = tower.width, tower.position_grid**2
    conv = partial(TensorLayout, shape=(width, 3, tower.patch, tower.patch), order=(1, 2, 3, 0))
    if tower.kind in ("clip", "siglip"):
        return {
            "patches": conv("embeddings.patch_embedding"),
            "class_tokens": TensorLayout("embeddings.class_embedding", shape=(width,)),
            "position_table": "embeddings.position_embedding.weight",
            "first_norm": "pre_layrnorm",
            "last_norm": "post_layernorm",
            **_blocks("encoder.layers", SELF_ATTN, ("layer_norm1", "layer_norm2")),
        }
    gains = {"attention_gain": "layer_scale1.lambda1", "ffn_gain": "layer_scale2.lambda1"}
    if tower.kind == "radio":
        return {
            "patches": "patch_generator.embedder",
            "class_tokens": "patch_generator.cls_token.token",
            "position_table": TensorLayout("patch_generator.pos_embed", shape=(1, cells, width)),
            **_blocks("blocks", (*["attn.qkv"] * 3, "attn.proj"), ("norm1", "norm2"), **gains),
        }
    ends: WeightNames = {
        "patches": conv("embeddings.patch_embeddings.projection"),
        "class_tokens": TensorLayout("embeddings.cls_token", shape=(1, 1, width)),
        "position_table": TensorLayout("embeddings.position_embeddings", shape=(1, 1 + cells, width)),
        "last_norm": "layernorm",
    }
    if tower.kind == "dinov2":
        attention = (*(f"attention.attention.{name}" for name in ("query", "key", "value")), "attention.output.dense")
        return {**ends, **_blocks("encoder.layer", attention, ("norm1", "norm2"), **gains)}
    attention = (*(f"attention.{name}_proj" for name in "qkv"), "attention.projection_layer")
    more = {"attention_gain": "lambda_1", "ffn_gain": "lambda_2"}
    more |= {"attention.query_norm": "attention.q_norm", "attention.key_norm": "attention.k_norm"}
    return {**ends, **_blocks("encoder.layer", attention, ("layernorm_before", "layernorm_after"), **more)}


def _whisper_names(encoder: Any, mels: int) -> WeightNames:
    width, mlp = encoder.width, {"ffn.up": "fc1", "ffn.down": "fc2"}
    return {
        "first_conv": TensorLayout("conv1", shape=(width, mels, 3), order=(1, 2, 0)),
        "second_conv": TensorLayout("conv2", shape=(width, width, 3), order=(1, 2, 0)),
        "position_table": TensorLayout("embed_positions.weight", shape=(encoder.positions, width)),
        "last_norm": "layer_norm",
        **_blocks("layers", SELF_ATTN, ("self_attn_layer_norm", "final_layer_norm"), **mlp),
    }


def open_encoder(folder: Folder, modality: str) -> tuple[Modality, Callable[[Abstract], Params]]:
    """The vision tower or the audio encoder in a model, as a modality with one encoder, and a reader of its weights."""
    settings = folder.settings()
    with parsing(f"The config of {folder.name}, as a model with an {modality} encoder"):
        config, names, wanted = _describe(settings, modality)
    checked = cache(lambda: _reader(Tensors(folder), names, wanted, settings))
    if not folder.on_hub:
        checked()
    return config, lambda abstract: checked()(abstract)


def _describe(settings: Settings, modality: str) -> tuple[Modality, WeightNames, dict[str, Spec]]:
    require(settings, quantization_config=())
    if modality == "audio":
        audio = AudioConfig().replace(_read_whisper(settings))
        audio.check("its encoder")
        encoder = audio.encoders[0]
        return audio, _whisper_names(encoder, audio.mels), specs(WhisperEncoder(encoder, audio.mels, ComputeConfig()))
    model_type = str(settings.get("model_type"))
    family = families().get(model_type)
    options = family.read_tower(settings) if family else None
    if options is None:  # a tower alone, or a whole CLIP or SigLIP, which leaves its tower's type unsaid
        own = {"model_type": model_type} | (settings.get("vision_config") or settings)
        options = read_tower(own, settings["image_processor"])
    image = ImageConfig().replace(options)
    image.check("its tower")
    tower = image.encoders[0]
    return image, tower_names(tower), specs(VisionTower(tower, image.patches(tower), ComputeConfig()))


def _reader(
    tensors: Tensors, names: WeightNames, wanted: Mapping[str, Spec], settings: Settings
) -> Callable[[Abstract], Params]:
    """The encoder may lie under any prefix, which its first module shows. Tensors outside it are not its own."""
    anchor = weight_name(names, next(iter(names)))
    found = [name.removesuffix(anchor) for name in tensors.shapes if f".{name}".endswith(f".{anchor}")]
    prefix = min(found, default="")
    stored = dict(wanted)
    if settings["model_type"] == "radio" and not any("layer_scale" in name for name in tensors.shapes):
        stored = {name: spec for name, spec in wanted.items() if not name.endswith("_gain")}  # see layerscale_value
    linked = links(with_prefixes(names, {"": prefix}), stored)
    read_stored = reader(tensors, linked, ignored=rf"^(?!{re.escape(prefix)})|{UNUSED}")

    def read(abstract: Abstract) -> Params:
        params = read_stored({name: like for name, like in abstract.items() if name in stored})
        for name in abstract.keys() - stored.keys():
            params[name] = place(np.full(abstract[name].shape, settings.get("layerscale_value", 1.0)), abstract[name])
        return params

    return read
