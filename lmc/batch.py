"""The type that data and model share."""

from typing import Any, NamedTuple


class Media(NamedTuple):
    """One modality's part of a batch: N slots in each row, the same number in every batch, filled from the first.

    | Modality | A slot holds | `slots` |
    |---|---|---|
    | `image` | a tile | uint8 [B, N, height, width, 3], RGB; each tower normalises it in its own way |
    | `video` | a frame | the same |
    | `audio` | a window | float32 [B, N, frames, mels], Whisper's log-mel spectrogram |

    A slot yields P features, `ModelConfig.slot_tokens[modality]`, and feature p of the row's slot n has the index
    n * P + p. A tile or frame uses all of its features, and a clip those that `AudioConfig.kept` lists. Spare slots
    hold zeros. Where a feature fills a token, the token's id is not read.
    """

    slots: Any
    index: Any  # int32 [B, T]: the feature of this row that takes each token's place, or -1


class Batch(NamedTuple):
    """Rows of tokens. Every leaf starts with the row axis, and is a NumPy or a JAX array.

    Masks come from `weights` and `segments`, never from a token's id. Where rows hold preference pairs, each odd
    segment is a prompt with its chosen answer, and the next is the same prompt with the rejected one.
    """

    tokens: Any  # int32 [B, T]
    targets: Any  # int32 [B, T]: the token that should follow each one
    weights: Any  # float32 [B, T]: each target's weight in the loss, 0 where there is none
    positions: Any  # int32 [B, T]: restarts at 0 in each packed document
    segments: Any  # int32 [B, T]: a token attends only within its segment; 0 is padding
    media: Any = None  # dict[str, Media]; the encoders of a modality that is left out do not run

    def chosen(self) -> "Batch":
        """Rows of pairs, with no targets in their rejected answers."""
        return self._replace(weights=self.weights * (self.segments % 2 == 1))
