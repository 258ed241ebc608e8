"""SmolVLM2: Idefics3 under another name, whose processor also takes video."""

from lmc.plugins import register
from lmc.weights.families.idefics3 import Idefics3


@register("family", "smolvlm")
class SmolVlm(Idefics3):
    model_type, class_prefix = "smolvlm", "SmolVLM"
