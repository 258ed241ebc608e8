"""An adapter's tensors, by the names of the model without PEFT's wrappers."""

import re
from collections.abc import Mapping

import numpy as np

from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.encoders import UNUSED_IN_TOWER
from lmc.weights.huggingface.peft.modules import DOWN, GATE_UP, PREFIX, in_memory
from lmc.weights.huggingface.peft.settings import is_named
from lmc.weights.huggingface.safetensors_io import Tensors

FUSED_EXPERTS = r"(.*\.experts)(\.base_layer)?(\.lora_[AB]\.weight)"
TOWER = r"\.(vision_tower|multi_modal_projector)\."  # whose adapters no text passes through


class AdapterTensors:
    """Each reader says which tensors it expects, and `check` refuses a file with any others."""

    def __init__(self, tensors: Tensors, settings: Settings, without_tower: bool = False) -> None:
        self._tensors, self._ignored = tensors, TOWER if without_tower else UNUSED_IN_TOWER
        self._expected: dict[str, tuple[int, ...]] = {}
        self.fused_experts = any(re.fullmatch(FUSED_EXPERTS, key) for key in tensors.shapes)
        self.keys = {self._unwrapped(key, settings): key for key in tensors.shapes}
        version = tuple(map(int, re.findall(r"\d+", str(settings.get("peft_version")))[:3]))
        if self.fused_experts and version and version < (0, 19, 1):
            raise UserError("peft_version is below 0.19.1, which laid out the factors of routed experts otherwise.")

    def _unwrapped(self, key: str, settings: Settings) -> str:
        name = in_memory(key.removeprefix(PREFIX))
        if fused := re.fullmatch(FUSED_EXPERTS, name):
            # PEFT wraps the experts once for each parameter, so that down_proj's wrapper is the outer one.
            experts, inner, ending = fused.groups()
            down = not inner and is_named(experts + DOWN, settings.get("target_parameters"))
            return experts + (DOWN if down else GATE_UP) + ending
        name = re.sub(r"\.(base_layer|token_adapter)(?=\.)", "", name)
        return re.sub(r"(?<=\.lora_magnitude_vector)\.weight$", "", name)

    def __contains__(self, name: str) -> bool:
        return name in self.keys

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[self.keys[name]].astype(np.float32)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors.shapes[self.keys[name]]

    def expect(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._expected |= shapes

    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A tensor that is needed before the whole file can be checked."""
        self.expect({name: shape})
        self._tensors.check({self.keys.get(name, PREFIX + name): shape}, ignored="")
        return self[name]

    def check(self) -> None:
        expected = dict(self._expected)
        for name in self.keys:  # PEFT may save a copied module twice more, as the copy and as the original
            first = re.sub(r"\.(modules_to_save(\.default)?|original_module)(?=\.)", "", name)
            if first in self._expected:
                expected[name] = self._expected[first]
        stored = {self.keys.get(name, PREFIX + name): shape for name, shape in expected.items()}
        self._tensors.check(stored, self._ignored)
