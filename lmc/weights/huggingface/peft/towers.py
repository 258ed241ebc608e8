"""What a PEFT adapter changes of a vision-language model's tower, projector and processor."""

from collections.abc import Callable, Mapping

import numpy as np

from lmc.config import AdapterConfig, ModelConfig
from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.counterpart import find_counterpart
from lmc.weights.huggingface.family import find_family
from lmc.weights.huggingface.files import IMAGE_PROCESSOR
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights
from lmc.weights.huggingface.peft import modules as peft
from lmc.weights.huggingface.peft.factors import read_adapter
from lmc.weights.huggingface.peft.tensors import AdapterTensors
from lmc.weights.huggingface.weight_names import Link


def read_folded(
    file: AdapterTensors, settings: Settings, linked: Mapping[str, Link], base: LazyWeights, stored: Arrays
) -> tuple[set[str], Callable[[], Arrays]]:
    """Only the decoder has slots for adapters, so the others are folded in: the parameters changed, and a reader."""
    chosen = {
        name: link
        for name, link in peft.adaptable(linked, fused_experts=False).items()
        if peft.is_dense(link) and (name + peft.LINEAR_FACTORS[0] in file or name + peft.IA3 in file)
    }
    options, factors = read_adapter(file, settings, chosen, base)
    adapter, changed = AdapterConfig().replace(options), {}
    for name, link in chosen.items():
        bias = f"{peft.module_of(link.first)}.bias"
        if adapter.lora_bias and bias not in base.specs:
            raise UserError(f"lora_bias cannot be folded into {name}, which has no bias.")
        changed[name] = [link.first, bias] if bias in base.specs else [link.first]

    def fold(name: str) -> Arrays:
        link, fetched = chosen[name], base.fetch(changed[name])
        kernel, *biases = (stored.get(ours, fetched[ours]) for ours in changed[name])
        kernel, bias = kernel.reshape(-1, peft.width_of(link.spec)), biases[0].reshape(-1) if biases else 0
        own = {key.rpartition(".")[2]: value[0] for key, value in factors(name).items()}
        if adapter.low_rank:
            kernel = kernel + adapter.lora_scale * own["lora_a"] @ own["lora_b"]
            bias = bias + adapter.lora_scale * own.get("lora_bias", 0)
        elif peft.scales_input(link):
            kernel = kernel * own["ia3"].T
        else:
            kernel, bias = kernel * own["ia3"], bias * own["ia3"]
        if adapter.kind == "dora":
            kernel = kernel * own["lora_magnitude"] / np.linalg.norm(kernel, axis=0)
        return dict(zip(changed[name], (kernel, np.asarray(bias)), strict=False))

    names = {ours for group in changed.values() for ours in group}
    return names, lambda: {ours: value for name in chosen for ours, value in fold(name).items()}


def with_processor(model: ModelConfig, processor: Settings) -> ModelConfig:
    """The model, preparing its pictures as the image processor that was saved with the adapter does."""
    if not (model.image.on and processor):
        return model
    found = find_counterpart(model)
    before, after = (
        find_family(found.settings).describe(found.settings | {"image_processor": settings}).model.image.flat()
        for settings in (found.files[IMAGE_PROCESSOR], processor)
    )
    return model.replace({f"image.{name}": value for name, value in after.items() if value != before[name]})
