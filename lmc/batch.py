"""The type that data and model share."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """Rows of tokens. Every leaf starts with the row axis, and is a NumPy or a JAX array.

    Masks come from `weights` and `segments`, never from a token's id.
    """

    tokens: Any  # int32 [B, T]
    targets: Any  # int32 [B, T]: the token that should follow each one
    weights: Any  # float32 [B, T]: each target's weight in the loss, 0 where there is none
    positions: Any  # int32 [B, T]: restarts at 0 in each packed document
    segments: Any  # int32 [B, T]: a token attends only within its segment; 0 is padding
    media: Any = None  # per modality, its fixed slots and the index of the feature that fills each token
