"""LLaVA, in and out."""

from lmc.config import ModelConfig
from lmc.config.media import ImageConfig
from lmc.plugins import register
from lmc.weights.families._vision_language import PLACEHOLDER, VisionLanguage, write_pixels, write_tower
from lmc.weights.huggingface.config_json import Options, Settings, read_activation, require, write_activation
from lmc.weights.huggingface.encoders import read_tower
from lmc.weights.huggingface.files import IMAGE_PROCESSOR, PROCESSOR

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
    module_prefixes = {
        "language_model.model.": "model.language_model.",
        "language_model.lm_head": "lm_head",
        "vision_tower.vision_model.": "model.vision_tower.",
        "": "model.",
    }
    placeholder_key = "image_token_index"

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

    def write_parts(self, model: ModelConfig, text: Settings) -> tuple[Settings, dict[str, Settings]]:
        image, tower = model.image, model.image.encoders[0]
        strategy = "default" if tower.drop_class_tokens else "full"
        settings = {
            "model_type": "llava",
            "architectures": ["LlavaForConditionalGeneration"],
            "text_config": text,
            "vision_config": _write_tower(image),
            "image_seq_length": image.tokens(),
            "vision_feature_layer": -1 if tower.feature_layer is None else tower.feature_layer,
            "vision_feature_select_strategy": strategy,
            "projector_hidden_act": write_activation(image.projector.activation),
            "multimodal_projector_bias": image.projector.bias,
            "tie_word_embeddings": model.tie_embeddings,
        }
        processor = {"processor_class": "LlavaProcessor", "image_token": PLACEHOLDER, "patch_size": tower.patch}
        processor |= {"vision_feature_select_strategy": strategy, "num_additional_image_tokens": tower.class_tokens}
        return settings, {PROCESSOR: processor, IMAGE_PROCESSOR: _write_preprocessor(image)}


def _write_tower(image: ImageConfig) -> Settings:
    tower = image.encoders[0]
    settings = write_tower(image) | {"model_type": TOWER_TYPES[tower.kind]}
    if tower.kind == "dinov2":  # transformers resizes its positions to the tiles
        settings |= {"image_size": (tower.position_grid or image.patches(tower)[0]) * tower.patch}
        settings |= {"mlp_ratio": max(tower.ffn_width // tower.width, 1), "qkv_bias": tower.qkv_bias}
        return settings | {"use_mask_token": False}
    settings["intermediate_size"] = tower.ffn_width
    return settings | ({"vision_use_head": False} if tower.kind == "siglip" else {})


def _write_preprocessor(image: ImageConfig) -> Settings:
    square, crops = {"height": image.height, "width": image.height}, image.resize == "crop"
    return write_pixels(image) | {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": round(image.height / image.crop_share)} if crops else square,
        "do_center_crop": crops,
        "crop_size": square,
    }
