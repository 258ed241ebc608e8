"""Rotary positions."""

import math
from typing import Literal, Self

from pydantic import model_validator

from lmc.config.section import Section, option


class RopeConfig(Section):
    dim: int = option(0, "Values of each ordinary head that rotate; 0 is the whole head", ge=0)
    base: float = option(10000.0, "Base of the rotary frequencies", gt=1)
    pairing: Literal["adjacent", "halves"] = option("adjacent", "Pair values (2j, 2j+1) or (j, j + half)")
    scaling: Literal["none", "linear", "llama3", "yarn", "dynamic", "longrope"] = option(
        "none", "How frequencies stretch to a longer context"
    )
    factor: float = option(1.0, "How many times longer the stretched context is", ge=1)
    original_length: int | None = option(None, "Context length before stretching; linear needs none", gt=0)
    slow_turns: float | None = option(None, "Pairs with fewer turns in that length stretch fully; default 1", gt=0)
    fast_turns: float | None = option(None, "Pairs with more turns do not stretch; default 4 (llama3), 32 (yarn)", gt=0)
    truncate: bool = option(True, "Round the ends of yarn's ramp outwards, to whole pairs")
    short_factors: tuple[float, ...] = option((), "longrope: each pair's stretch, in a text within the original length")
    long_factors: tuple[float, ...] = option((), "longrope: each pair's stretch, in a longer text")
    fraction: float = option(1.0, "Share of the pairs that turn; the slowest stand still, as in p-RoPE", gt=0, le=1)
    amplitude: float | None = option(None, "Multiplies the rotated values; yarn and longrope have a default", gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % 2:
            raise ValueError(f"model.rope.dim must be even, as values rotate in pairs; got {self.dim}")
        uniform = self.scaling in ("none", "linear")
        self.refuse_unused(
            "model.rope.",
            ("factor", self.scaling != "none", "model.rope.scaling"),
            ("*_turns", self.scaling in ("llama3", "yarn"), "llama3 or yarn scaling"),
            ("original_length", not uniform, "llama3, yarn, dynamic or longrope scaling"),
            ("truncate", self.scaling == "yarn", "yarn scaling"),
            ("*_factors", self.scaling == "longrope", "longrope scaling"),
        )
        if not uniform and self.original_length is None:
            raise ValueError(f"model.rope.scaling {self.scaling} needs model.rope.original_length")
        if self.turns[0] >= self.turns[1]:
            raise ValueError("model.rope.slow_turns must be below model.rope.fast_turns")
        if any(factor <= 0 for factor in (*self.short_factors, *self.long_factors)):
            raise ValueError("model.rope.short_factors and long_factors must be positive")
        return self

    def check_size(self, size: int) -> None:
        """For a head in which `size` values rotate."""
        if self.scaling == "longrope" and not len(self.short_factors) == len(self.long_factors) == size // 2:
            raise ValueError(f"model.rope.short_factors and long_factors need {size // 2} numbers each, one for a pair")
        if self.scaling == "dynamic" and size <= 2:
            raise ValueError("model.rope.scaling dynamic needs more than one pair of rotated values")

    @property
    def turns(self) -> tuple[float, float]:
        return self.slow_turns or 1.0, self.fast_turns or (32.0 if self.scaling == "yarn" else 4.0)

    @property
    def scale(self) -> float:
        """What the rotated values are multiplied by."""
        if self.amplitude:
            return self.amplitude
        if self.scaling == "longrope":
            return math.sqrt(1 + math.log(self.factor, max(self.original_length or 2, 2)))
        return 1 + math.log(self.factor) / 10 if self.scaling == "yarn" else 1.0
