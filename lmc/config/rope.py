"""Rotary positions."""

import math
from typing import Literal, Self

from pydantic import model_validator

from lmc.config.section import Section, option


class RopeConfig(Section):
    dim: int = option(0, "Values of each ordinary head that rotate; 0 is the whole head", ge=0)
    base: float = option(10000.0, "Base of the rotary frequencies", gt=1)
    pairing: Literal["adjacent", "halves"] = option("adjacent", "Pair values (2j, 2j+1) or (j, j + half)")
    scaling: Literal["none", "linear", "llama3", "yarn"] = option("none", "How frequencies stretch to a longer context")
    factor: float = option(1.0, "How many times longer the stretched context is", ge=1)
    original_length: int | None = option(None, "Context length before stretching (llama3, yarn)", gt=0)
    slow_turns: float | None = option(None, "Pairs with fewer turns in that length stretch fully; default 1", gt=0)
    fast_turns: float | None = option(None, "Pairs with more turns do not stretch; default 4 (llama3), 32 (yarn)", gt=0)
    amplitude: float | None = option(None, "Multiplies the rotated values; yarn's default is 1 + ln(factor)/10", gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % 2:
            raise ValueError(f"model.rope.dim must be even, as values rotate in pairs; got {self.dim}")
        by_frequency = self.scaling in ("llama3", "yarn")
        self.refuse_unused("model.rope.", ("factor", self.scaling != "none", "model.rope.scaling"))
        self.refuse_unused("model.rope.", ("original_length *_turns", by_frequency, "llama3 or yarn scaling"))
        if by_frequency and self.original_length is None:
            raise ValueError(f"model.rope.scaling {self.scaling} needs model.rope.original_length")
        if self.turns[0] >= self.turns[1]:
            raise ValueError("model.rope.slow_turns must be below model.rope.fast_turns")
        return self

    @property
    def turns(self) -> tuple[float, float]:
        return self.slow_turns or 1.0, self.fast_turns or (32.0 if self.scaling == "yarn" else 4.0)

    @property
    def scale(self) -> float:
        """What the rotated values are multiplied by."""
        return self.amplitude or (1 + math.log(self.factor) / 10 if self.scaling == "yarn" else 1.0)
