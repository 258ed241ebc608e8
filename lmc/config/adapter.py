"""Adapters: small trained parts on a frozen base."""

from typing import Literal, Self

from pydantic import model_validator

from lmc.config.section import Section, option, setting

Init = Literal["xavier", "normal", "zero"]
DEFAULT_RANK = {"houlsby": 32, "lora": 8, "dora": 8}


class AdapterConfig(Section):
    kind: Literal["houlsby", "ia3", "lora", "dora"] | None = option(None, "The adapter to train on a frozen init.base")
    layers: tuple[int, ...] | None = option(None, "Layers that get adapters; default all")
    rank: int | None = option(None, "LoRA's rank (default 8) or Houlsby's width (default 32)", gt=0, le=2**16)
    alpha: float | None = option(None, "LoRA's update is scaled by alpha / rank; default twice the rank", gt=0)
    dropout: float = option(0.0, "Dropout on LoRA's input or Houlsby's output", ge=0, lt=1)
    targets: tuple[str, ...] | None = option(None, "Patterns naming the matrices that LoRA or IA3 adapts")
    lora_bias: bool = option(False, "Add a bias to LoRA's update")
    type: Literal["linear_adapter", "parallel_adapter"] = option("parallel_adapter", "NeMo's kind of Houlsby adapter")
    norm_position: Literal["pre", "post", "none"] = option("pre", "Where a Houlsby adapter's LayerNorm stands")
    column_init: Init = option("xavier", "Initialisation of a parallel_adapter's down-projection")
    row_init: Init = option("zero", "Initialisation of a parallel_adapter's up-projection")
    output: str | None = setting(None, "Folder to which the final adapter is also exported")
    new_tokens: int = option(0, "Embedding rows that the adapter adds to its base", role="worked out", ge=0)
    new_parts: tuple[str, ...] = option((), "Encoders and projectors that it adds", role="worked out")

    @property
    def size(self) -> int:
        """The rank or width in use."""
        return self.rank or DEFAULT_RANK[str(self.kind)]

    @property
    def low_rank(self) -> bool:
        return self.kind in ("lora", "dora")

    @property
    def unties(self) -> bool:
        """Whether it adapts a tied head and embedding differently. DoRA normalises them along different axes."""
        apart = {"head", "embed"} if self.kind == "dora" else {"head"}
        return self.low_rank and not apart.isdisjoint(self.targets or ())

    @property
    def lora_scale(self) -> float:
        return (self.alpha or 2 * self.size) / self.size

    @model_validator(mode="after")
    def _check(self) -> Self:
        kind, linear = self.kind, self.type == "linear_adapter"
        self.refuse_unused(
            "adapter.",
            ("*", kind, "adapter.kind"),
            ("rank dropout", kind != "ia3", "a houlsby or lora adapter, not ia3"),
            ("targets", kind != "houlsby", "an ia3 or lora adapter, not houlsby"),
            ("alpha", self.low_rank, f"a lora adapter, not {kind}"),
            ("lora_bias", kind == "lora", f"a lora adapter, not {kind}"),
            ("type norm_position *_init", kind == "houlsby", f"a houlsby adapter, not {kind}"),
            ("*_init", not linear, "adapter.type parallel_adapter"),
        )
        if linear and self.norm_position == "none":
            raise ValueError("a linear_adapter needs adapter.norm_position pre or post")
        if self.column_init == self.row_init == "zero":
            raise ValueError("with adapter.column_init and adapter.row_init both zero, no gradient reaches either")
        if self.layers == () or self.targets == ():
            raise ValueError("adapter.layers and adapter.targets cannot be empty")
        return self
