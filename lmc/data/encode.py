"""An example as tokens, with a place for every feature of its media. Training, prompts and scoring share this."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from lmc.data.example import Example, Span
from lmc.data.media.files import MediaRoot, PlacedMedium
from lmc.data.media.slots import SLOT_MARK, SlotLayout, slots_used
from lmc.data.records import BadRecord
from lmc.data.tokenizers import Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray  # 0 where a feature stands
    trained: np.ndarray
    media: Sequence[PlacedMedium] = ()
    cut: bool = False  # whether an expendable span lost its end
    fewer_tiles: bool = False  # whether an image has fewer than it would in a longer row


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, layout: SlotLayout) -> None:
        self.tokenizer, self.layout = tokenizer, layout

    @cached_property
    def _with_slot(self) -> Tokenizer:
        """A private copy that knows SLOT_MARK, so that the model's own vocabulary needs no placeholder."""
        return self.tokenizer.with_tokens([SLOT_MARK])

    def encode(
        self, example: Example, limit: int, slots: Mapping[str, int], root: MediaRoot, where: str, *, whole: bool
    ) -> Encoded:
        """Images get fewer tiles, and then an expendable span loses its end, until it fits `limit` tokens and `slots`.

        Even then it may not fit. Unless it is wanted `whole`, the far end of a huge text is never tokenised.
        """
        spans, start = list(example.spans), example.start_ids
        if start is None:
            start = self.tokenizer.start_before(spans[0].text if spans and not spans[0].literal else "")
        for index, span in enumerate(spans):
            if len(span.text) > limit and (span.expendable or not whole):
                spans[index] = span._replace(text=self.tokenizer.shortened(span.text, limit - len(start)))
        choices = self.layout.choices([span.medium for span in spans if span.medium], root, where)
        full = next(choices)
        for media in chain([full], choices):
            encoded = self._tokenise(start, spans, media)
            if len(encoded.tokens) <= limit and all(slots_used(encoded.media)[kind] <= slots[kind] for kind in slots):
                break
        for index in [index for index, span in enumerate(spans) if span.expendable]:
            while len(encoded.tokens) > limit and spans[index].text:
                # Tokens join differently at the new end, so the shorter text is measured again.
                text, excess = spans[index].text, len(encoded.tokens) - limit
                kept = self.tokenizer.decode(self.tokenizer.encode(text)[:-excess]).rstrip("\ufffd")
                spans[index] = spans[index]._replace(text=text[: min(len(kept), len(text) - 1)])
                encoded = self._tokenise(start, spans, media)._replace(cut=True)
        return encoded._replace(fewer_tiles=True) if media != full else encoded

    def _tokenise(self, start: Sequence[int], spans: Sequence[Span], media: Sequence[PlacedMedium]) -> Encoded:
        placeholders = map(self.layout.placeholder, media)
        spans = [Span(next(placeholders)) if span.medium else span for span in spans]
        ids, trained = (self._with_slot if media else self.tokenizer).encode_spans(spans)
        ids = np.concatenate([start, ids]).astype(np.int64)
        trained = np.concatenate([np.zeros(len(start), bool), trained]).astype(bool)
        if not media:
            return Encoded(ids, trained)
        features = [self.layout.features(medium) for medium in media]
        sizes = [len(slot) for own in features for slot in own]
        places = np.flatnonzero(ids == self._with_slot.specials[SLOT_MARK])
        if len(places) != len(sizes):
            raise BadRecord(f"its text has {len(places)} placeholders for {len(sizes)} tiles, frames and windows")
        widths = np.ones(len(ids), np.int64)
        widths[places], ids[places], trained[places] = sizes, 0, False
        starts = iter((np.cumsum(widths) - widths)[places].tolist())
        media = [m._replace(starts=[next(starts) for _ in own]) for m, own in zip(media, features, strict=True)]
        return Encoded(np.repeat(ids, widths), np.repeat(trained, widths), media)
