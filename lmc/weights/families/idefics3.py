"""Idefics3, whose `model_type` the first SmolVLMs have too."""

import math

from lmc.config import ModelConfig
from lmc.data.media.slots import AROUND
from lmc.errors import UserError
from lmc.plugins import register
from lmc.weights.families._vision_language import VisionLanguage, write_pixels, write_tower
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.encoders import FILTERS, SIGLIP, TOWERS, read_tower
from lmc.weights.huggingface.files import IMAGE_PROCESSOR, PROCESSOR

# Its tower is SigLIP with other defaults, and is also read from a folder of its own.
TOWER = SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
TOWERS["smolvlm_vision"] = TOWERS["idefics3_vision"] = ("siglip", TOWER)


@register("family", "idefics3")
class Idefics3(VisionLanguage):
    model_type, class_prefix = "idefics3", "Idefics3"
    names = {"image.projector.output": "model.connector.modality_projection.proj"}
    decoder_prefixes = {"model.": "model.text_model."}
    tower_prefixes = {"siglip": "model.vision_model."}
    placeholder_key, wrapper, markers = "image_token_id", "smolvlm", (AROUND,)

    def read_tower(self, settings: Settings) -> Options:
        tower = (settings.get("vision_config") or {}) | {"model_type": "smolvlm_vision"}
        return read_tower(tower, settings["image_processor"])

    def read_parts(self, settings: Settings) -> tuple[Settings, Options]:
        text = {"model_type": "llama"} | (settings.get("text_config") or {"rms_norm_eps": 1e-5})
        text["tie_word_embeddings"] = bool(settings.get("tie_word_embeddings"))
        image, processor = self.read_tower(settings), settings["image_processor"]
        side = image["height"]
        require(processor, max_image_size=({"longest_edge": side},))
        image |= {"pixel_shuffle": settings.get("scale_factor", 2), "projector.kind": "affine", "projector.bias": False}
        image |= {"wrapper": self.wrapper, "resample": FILTERS[processor.get("resample") or 1]}
        if not processor.get("do_image_splitting", True):
            return text, image
        require(processor, do_resize=(True,))
        across, rest = divmod(processor.get("size", {}).get("longest_edge", 4 * side), side)
        if rest:
            raise UserError(f"its image processor's longest_edge must be a whole number of tiles, each {side} wide.")
        return text, image | {"tiling": "smolvlm", "max_tiles": across**2, "thumbnail": True}

    def write_parts(self, model: ModelConfig, text: Settings) -> tuple[Settings, dict[str, Settings]]:
        image, name = model.image, self.class_prefix
        tower = {"model_type": f"{self.model_type}_vision", "intermediate_size": image.encoders[0].ffn_width}
        settings = {
            "model_type": self.model_type,
            "architectures": [f"{name}ForConditionalGeneration"],
            "text_config": text,
            "vision_config": write_tower(image) | tower,
            "scale_factor": image.pixel_shuffle,
            "tie_word_embeddings": model.tie_embeddings,
        }
        pictures = write_pixels(image) | {
            "image_processor_type": f"{name}ImageProcessor",
            "do_image_splitting": image.tiling != "none",
            "do_resize": image.tiling != "none",  # or a whole picture would be resized twice
            "max_image_size": {"longest_edge": image.height},
            "size": {"longest_edge": math.isqrt(image.max_tiles) * image.height},
        }
        processor = {"processor_class": f"{name}Processor", "image_seq_len": image.tokens()}
        return settings, {PROCESSOR: processor, IMAGE_PROCESSOR: pictures}
