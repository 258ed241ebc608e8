"""Gemma 3's multimodal checkpoints, of which lmc reads the language model alone."""

import logging

from lmc.plugins import register
from lmc.weights.families.gemma3_text import Gemma3Text
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.family import Architecture, Family
from lmc.weights.huggingface.weight_names import with_prefixes

log = logging.getLogger(__name__)


@register("family", "gemma3")
class Gemma3(Family):
    ignored = rf"{Family.ignored}|^(model\.)?(vision_tower|multi_modal_projector)\."
    prefixes = {
        "language_model.model.": ("model.language_model.", "language_model."),
        "language_model.lm_head": ("lm_head",),
    }
    decoder_modules = {"model.": "model.language_model."}

    def describe(self, settings: Settings) -> Architecture:
        log.info("Reading the language model of Gemma 3, without its vision tower.")
        text = dict(settings.get("text_config") or {})
        if text.pop("final_logit_softcapping", None):
            log.warning("The model's final_logit_softcapping has no effect beside a tower, here as in transformers.")
        text["tie_word_embeddings"] = bool(settings.get("tie_word_embeddings", True))
        model, names, *_ = Gemma3Text().describe(text)
        return Architecture(model, with_prefixes(names, {"": "language_model."}), self.ignored, self.prefixes)
