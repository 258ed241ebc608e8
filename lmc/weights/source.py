"""The one view of a saved model, whether it is a run's checkpoint or a Hugging Face folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from etils import epath

from lmc.config import AdapterConfig, Config, ModelConfig
from lmc.data.tokenizers import Tokenizer
from lmc.model.parameters import Params
from lmc.weights.inherited import Inherited

Abstract = Mapping[str, jax.ShapeDtypeStruct]
Files = Callable[[], dict[str, epath.Path]]  # by their names within a model's folder, with its config last


class BaseRef(NamedTuple):
    """How an adapter knows its base. Folders from other libraries have no fingerprint."""

    name: str
    step: int | None
    fingerprint: str | None

    def is_same(self, other: "BaseRef") -> bool:
        known = self.fingerprint and other.fingerprint
        return self.fingerprint == other.fingerprint if known else self.name == other.name


@dataclass(frozen=True)
class Source:
    """A model that has been found and checked, but whose weights are not yet read."""

    name: str  # opens this very model again: a hub name with @COMMIT, or an absolute path, with @STEP for a run
    model: ModelConfig
    adapter: AdapterConfig
    tokenizer: Tokenizer
    read: Callable[[Abstract], Params]  # the named parameters, in the type and on the devices asked for
    fingerprint: Callable[[], str]  # of the weights, wherever they lie
    step: int | None = None
    config: Config | None = None  # of the run, if it is one
    base: BaseRef | None = None  # if the source is an adapter
    base_model: ModelConfig | None = None  # the architecture of an adapter's base, from which its own may differ
    base_stop_ids: tuple[int, ...] = ()  # where transformers stops an adapter's base, if that is a folder of its own
    names: frozenset[str] | None = None  # the parameters that an adapter's own files hold; the rest are the base's
    prompting: Mapping[str, Any] = field(default_factory=dict)  # of an export: the data options that lay out prompts
    inherited: Inherited = field(default_factory=Inherited)
    trained_on: str | None = None  # the fingerprint of a run's data
    checkpoint: str | None = None  # of an export: the fingerprint of the run's checkpoint that it was made from
    files: Files | None = None  # its files, or for an adapter its base's; None if they are on the hub
    kept: str | None = None  # the copy that is read in place of the model, or of an adapter's base

    @property
    def tied_base(self) -> bool:
        return bool(self.base_model and self.base_model.tie_embeddings)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Chat models often end on several tokens, of which the tokenizer names only one."""
        ends = self.inherited.generation.get("eos_token_id")
        listed = ends if isinstance(ends, list) else [ends]
        return tuple(end for end in listed if isinstance(end, int) and 0 <= end < (self.model.vocab_size or 0))
