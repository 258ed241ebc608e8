"""Saved models of one architecture and vocabulary, with the data on which they are compared."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from lmc.batch import Batch
from lmc.config.model import TRAINING_ONLY
from lmc.config.schema import QUANTIZED
from lmc.data.loader import open_data
from lmc.data.sampling import sample
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError
from lmc.inference.scoring_config import scoring_config
from lmc.model.decoder import shared_decoder
from lmc.model.parameters import specs
from lmc.symmetry.slots import Weights
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from lmc.weights.source import Source

log = logging.getLogger(__name__)

OTHER_ORDER = 2**31  # or a fit would use just the rows on which the run of that seed began, and favour that run
# The last parts of the names of options that do not change what given weights compute.
IMMATERIAL = {name.rpartition(".")[2] for name in TRAINING_ONLY} | {"output", "column_init", "row_init", "type"}
# Options with several spellings of one value. A real difference in them shows in the shapes of the parameters.
SHAPING = {"model.max_positions", "model.kv_heads", "model.head_size", "model.attention_bias", "model.mla.layers"}
SHAPING |= {"model.attention_out_bias", "model.moe.expert_width", "model.moe.layers"}
SHAPING |= {"adapter.layers", "adapter.targets", "adapter.rank"}


class Scored(NamedTuple):
    batches: list[Batch]
    tokens: int  # that are targets


class ComparedModels:
    """All are scored on the same batches, sampled from all of each split of the first one's data, under `overrides`.

    `scored` has those of every split. `split`, `batches` and `tokens` are the first split's.
    """

    def __init__(
        self,
        refs: Sequence[str | Source],
        overrides: Mapping[str, Any],
        split: str | Sequence[str],
        batches: int | None,
    ) -> None:
        self._open(refs)
        first = self.sources[0]
        self.model = shared_decoder(first.model, first.adapter)
        self.config = scoring_config(first, overrides)

        splits = [split] if isinstance(split, str) else split
        self.scored = {name: self._sample(name, batches) for name in splits}
        self.split = splits[0]
        self.batches, self.tokens = self.scored[self.split]

        self._training_rows = self.config.data.batch_size
        if first.config and "data.batch_size" not in overrides:
            self._training_rows = first.config.microbatch_rows()

    def on_same_data(self, refs: Sequence[str | Source]) -> "ComparedModels":
        """Other checkpoints of the same runs."""
        others = copy.copy(self)
        others._open(refs)
        return others

    def _open(self, refs: Sequence[str | Source]) -> None:
        self.refs = [_name(ref) for ref in refs]
        self.sources = [ref if isinstance(ref, Source) else open_model(ref) for ref in refs]
        for ref, source in zip(self.refs[1:], self.sources[1:], strict=True):
            if found := differences(self.sources[0], source):
                raise UserError(f"{self.refs[0]} and {ref} cannot be compared weight by weight: {'; '.join(found)}.")

    def _sample(self, split: str, count: int | None) -> Scored:
        first, rows = self.sources[0], self.config.data.eval_batch_size or self.config.data.batch_size
        data = open_data(self.config.data, 0, first.tokenizer, [split], model=first.model)
        every = list(data.eval_rows(split).values())
        chosen = sample(every, count and count * rows)
        batches = list(data.eval_batches(split, rows, range(rows), chosen))
        tokens = int(sum((batch.weights > 0).sum() for batch in batches))
        if not tokens:
            raise UserError(f"The batches sampled from the {split} split have no targets. Raise --batches.")
        amount = "all" if len(chosen) == every[-1].stop else "a sample of"
        start = "" if all(part.whole for part in data.parts(split)) else "the start of "
        log.info("Scoring %s %s targets of %sthe %s split.", amount, f"{tokens:,}", start, split)
        return Scored(batches, tokens)

    def weights(self, index: int) -> Weights:
        """One model's, read afresh. A quantised base has the values that the first model's run gives it."""
        held = self.config.compute.frozen_dtype
        params = load_weights(self.sources[index], dtype=held if held in QUANTIZED else None)[1]
        weights = {name: np.asarray(value[...], np.float32) for name, value in params.items()}
        for name, array in weights.items():
            if not np.isfinite(array).all():
                raise UserError(f"{name} of {self.refs[index]} is not finite. Choose a checkpoint before it diverged.")
        return weights

    @contextmanager
    def training(self, seed: int) -> Iterator[Iterator[Batch]]:
        """Batches on which an alignment may be fitted, without end."""
        first, config = self.sources[0], self.config.data.replace({"batch_size": self._training_rows})
        data = open_data(config, seed + OTHER_ORDER, first.tokenizer, ["train"], model=first.model)
        with closing(data.train_batches(0, range(config.batch_size))) as batches:
            yield batches


def _name(ref: str | Source) -> str:
    if not isinstance(ref, Source):
        return ref
    return f"{ref.name}, edited" if ref.checkpoint == "edited" else ref.name


def differences(a: Source, b: Source) -> list[str]:
    """Why two models' weights do not correspond, if they do not."""
    ours, theirs = _options(a), _options(b)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    shapes = [{name: spec.shape for name, spec in specs(shared_decoder(s.model, s.adapter)).items()} for s in (a, b)]
    if shapes[0] == shapes[1]:
        names = [name for name in names if name not in SHAPING]
    found = [f"{name} is {ours.get(name)} and {theirs.get(name)}" for name in names]
    if shapes[0] != shapes[1] and not found:
        found = [f"only one has {min(shapes[0].keys() ^ shapes[1].keys())}"]
    if a.adapter.kind != b.adapter.kind:
        found.append("lmc export --merge folds a LoRA or IA3 adapter into its base")
    return found + _vocabulary_difference(a.tokenizer, b.tokenizer)


def _options(source: Source) -> dict[str, Any]:
    options = {f"model.{name}": value for name, value in source.model.explicit().flat().items()}
    options |= {"model.moe.top_k": source.model.moe.chosen, "model.moe.normalize": source.model.moe.normalizes}
    options |= {f"adapter.{name}": value for name, value in source.adapter.flat().items()}
    options = {name: value for name, value in options.items() if name.rpartition(".")[2] not in IMMATERIAL}
    return options | {f"model.{name}": value for name, value in source.model.plugin_values().items()}


def _vocabulary_difference(a: Tokenizer, b: Tokenizer) -> list[str]:
    if a.fingerprint == b.fingerprint:
        return []
    if (a.unit, a.vocab_size) != (b.unit, b.vocab_size):
        return [f"the vocabularies have {a.vocab_size:,} {a.unit} and {b.vocab_size:,} {b.unit} tokens"]
    for token in range(a.vocab_size):
        if a.decode([token]) != b.decode([token]):
            return [f"token {token} of the vocabulary is {a.decode([token])!r} and {b.decode([token])!r}"]
    return []
