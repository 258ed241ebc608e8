"""A model's own generation settings, as the defaults beneath a user's."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from pydantic import ValidationError

from lmc.config.generation import HONOURED, UNIMPLEMENTED, UNIMPLEMENTED_SAMPLING, GenerationSettings, off_default
from lmc.errors import UserError
from lmc.inference.generation import MAX_NEW_TOKENS, NEW_TOKENS, Decoding
from lmc.inference.penalties import Penalties
from lmc.inference.sampling import Sampling
from lmc.weights.source import Source

log = logging.getLogger(__name__)


class DecodingRequest:
    """What a user asks for, checked at once. What is None, also within `sampling`, is left to the model."""

    def __init__(
        self, limit: int | None, sampling: Sampling, penalty: float | None, seed: int, stop: Iterable[str], rows: int
    ) -> None:
        self._limit, self._penalty = limit, penalty
        penalties = Penalties(1.0 if penalty is None else penalty)
        self.decoding = Decoding(NEW_TOKENS if limit is None else limit, sampling, seed, tuple(stop), rows, penalties)

    def for_model(self, source: Source) -> Decoding:
        generation = source.inherited.generation
        own, asked = _checked(generation, source.name), self.decoding
        stops = (own.stop_strings,) if isinstance(own.stop_strings, str) else own.stop_strings
        decoding = replace(
            asked,
            sampling=_sampling(asked.sampling, own),
            stop=(*asked.stop, *filter(None, stops)),
            penalties=_penalties(own, self._penalty, source.stop_ids),
        )
        if self._limit is None and own.max_new_tokens:
            decoding = replace(decoding, max_new_tokens=min(own.max_new_tokens, MAX_NEW_TOKENS))
        elif self._limit is None and "max_length" in own.model_fields_set:
            decoding = replace(decoding, max_new_tokens=MAX_NEW_TOKENS, max_length=own.max_length)

        unused = off_default(generation, UNIMPLEMENTED | ({} if decoding.sampling.greedy else UNIMPLEMENTED_SAMPLING))
        if unused:
            named = ", ".join(f"{key} {json.dumps(value)[:60]}" for key, value in unused.items())
            log.warning("The model's generation config asks for %s, which lmc does not implement.", named)
        return decoding


def _checked(generation: dict[str, Any], name: str) -> GenerationSettings:
    try:
        return GenerationSettings(**off_default(generation, HONOURED))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"The generation config of {name} has a wrong {first['loc'][0]} ({first['msg']}). "
            "Correct it, or give --no-generation-config."
        ) from None


def _sampling(asked: Sampling, own: GenerationSettings) -> Sampling:
    model_samples = own.do_sample and own.temperature > 0
    if asked.temperature == 0 or (asked.greedy and not model_samples):
        return asked
    top_k = own.top_k if own.do_sample or "top_k" in own.model_fields_set else 0
    theirs = Sampling(own.temperature or None, max(top_k, 0), own.top_p, own.min_p)
    return replace(theirs, **{name: value for name, value in asdict(asked).items() if value is not None})


def _penalties(own: GenerationSettings, repetition: float | None, stop_ids: tuple[int, ...]) -> Penalties:
    ends = [(end,) for end in stop_ids]  # which bad_words_ids cannot forbid
    bad_words = [words for words in own.bad_words_ids if words and words not in ends]
    return Penalties(
        repetition=repetition or own.repetition_penalty,
        no_repeat_ngram_size=own.no_repeat_ngram_size,
        min_new_tokens=own.min_new_tokens,
        min_length=0 if own.min_new_tokens else own.min_length,
        banned=(*bad_words, *((token,) for token in own.suppress_tokens)),
        banned_first=tuple(own.begin_suppress_tokens),
    )
