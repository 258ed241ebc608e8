"""The settings that a published model has beside its architecture, which pass through training into its exports."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Inherited:
    """All in transformers' spelling. None changes how a model trains, so they are no part of a run's identity."""

    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    tokenizer: dict[str, Any] = field(default_factory=dict)  # those of tokenizer_config.json that change no id
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name, all but the default one
    video_processor: dict[str, Any] = field(default_factory=dict)
    model_type: str | None = None

    def over(self, base: "Inherited") -> "Inherited":
        """An adapter's settings, with its base's where it has none."""
        return Inherited(
            base.generation | self.generation,
            base.tokenizer | self.tokenizer,
            base.chat_templates | self.chat_templates,
            self.video_processor or base.video_processor,
            self.model_type or base.model_type,
        )

    def for_context(self, before: int | None, after: int | None) -> "Inherited":
        """A model whose context has grown must not have its texts truncated to the former length."""
        longest = self.tokenizer.get("model_max_length")
        if longest and before and after and after > max(before, longest):
            return replace(self, tokenizer=self.tokenizer | {"model_max_length": after})
        return self
