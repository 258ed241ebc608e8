"""Tokens that a reply's past makes less likely, or rules out. The rules are those of transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lmc.errors import UserError
from lmc.inference.replies import Reply


class Marks(NamedTuple):
    seen: Bool[np.ndarray, "B V"]
    banned: Bool[np.ndarray, "B V"]
    repetition: float


@dataclass(frozen=True)
class Penalties:
    repetition: float = 1.0  # shrinks the logit of each token that the prompt or the reply already holds
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0  # no stop token comes before this many others
    min_length: int = 0  # the same, counting the prompt
    banned: tuple[tuple[int, ...], ...] = ()  # sequences whose last token may not follow the others
    banned_first: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < self.repetition < math.inf:
            raise UserError(f"The repetition penalty must be above 0, and 1 is none; got {self.repetition}.")

    def marks(self, replies: Sequence[Reply], rows: int, vocab_size: int) -> Marks | None:
        """For the next token of each reply."""
        if self == Penalties():
            return None
        seen, banned = np.zeros((2, rows, vocab_size), bool)
        for row, reply in enumerate(replies):
            ids = np.array([*reply.prompt.ids, *reply.tokens])
            if reply.prompt.media:  # whose features stand on the id 0
                ids[: len(reply.prompt.ids)][np.equal(reply.prompt.ids, 0)] = vocab_size
            seen[row, ids[ids < vocab_size]] = True
            banned[row, [token for token in self._banned(reply, ids) if token < vocab_size]] = True
        return Marks(seen, banned, float(self.repetition))

    def _banned(self, reply: Reply, ids: np.ndarray) -> list[int]:
        tokens = [words[-1] for words in self.banned if tuple(ids[len(ids) + 1 - len(words) :]) == words[:-1]]
        if not reply.tokens:
            tokens += self.banned_first
        if len(reply.tokens) < self.min_new_tokens or len(ids) < self.min_length:
            tokens += reply.prompt.stop_ids
        if 0 < self.no_repeat_ngram_size <= len(ids):
            ngrams = np.lib.stride_tricks.sliding_window_view(ids, self.no_repeat_ngram_size)
            tokens += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
        return tokens


def penalised(logits: Float[Array, "B V"], marks: Marks) -> Float[Array, "B V"]:
    lowered = jnp.where(logits < 0, logits * marks.repetition, logits / marks.repetition)
    return jnp.where(marks.banned, -jnp.inf, jnp.where(marks.seen, lowered, logits))
