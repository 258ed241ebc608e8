"""SmolVLM and Idefics3, which are read but not written."""

from lmc.errors import UserError
from lmc.plugins import register
from lmc.weights.families._vision_language import VisionLanguage
from lmc.weights.huggingface.config_json import Options, Settings, require
from lmc.weights.huggingface.encoders import FILTERS, SIGLIP, TOWERS, read_tower

# Its tower is SigLIP with other defaults, and is also read from a folder of its own.
TOWER = SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
TOWERS["smolvlm_vision"] = TOWERS["idefics3_vision"] = ("siglip", TOWER)


@register("family", "smolvlm")
class SmolVlm(VisionLanguage):
    aliases = ("idefics3",)
    names = {"image.projector.output": "model.connector.modality_projection.proj"}
    decoder_prefixes = {"model.": "model.text_model."}
    tower_prefixes = {"siglip": "model.vision_model."}

    def read_tower(self, settings: Settings) -> Options:
        tower = (settings.get("vision_config") or {}) | {"model_type": "smolvlm_vision"}
        return read_tower(tower, settings["image_processor"])

    def read_parts(self, settings: Settings) -> tuple[Settings, Options]:
        text = {"model_type": "llama"} | (settings.get("text_config") or {})
        text["tie_word_embeddings"] = bool(settings.get("tie_word_embeddings"))
        image, processor = self.read_tower(settings), settings["image_processor"]
        side = image["height"]
        require(processor, max_image_size=({"longest_edge": side},), do_resize=(True,))
        image |= {"pixel_shuffle": settings.get("scale_factor", 2), "projector.kind": "affine", "projector.bias": False}
        image |= {"wrapper": "smolvlm", "resample": FILTERS[processor.get("resample") or 1]}
        if not processor.get("do_image_splitting", True):
            return text, image
        across, rest = divmod(processor.get("size", {}).get("longest_edge", 4 * side), side)
        if rest:
            raise UserError(f"its image processor's longest_edge must be a whole number of tiles, each {side} wide.")
        return text, image | {"tiling": "smolvlm", "max_tiles": across**2, "thumbnail": True}
