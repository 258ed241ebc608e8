"""Straight lines between models, and their barriers."""

from collections.abc import Sequence

import numpy as np

from lmc.batch import Batch
from lmc.connectivity.merging import weighted_sum
from lmc.connectivity.probe import mean_loss
from lmc.connectivity.symmetry import Weights
from lmc.model.decoder import Decoder


def sweep(model: Decoder, a: Weights, b: Weights, batches: Sequence[Batch], points: int) -> list[float]:
    """The loss at evenly spaced points from A to B. All share one compiled function."""
    return [mean_loss(model, weighted_sum([a, b], [1 - t, t]), batches) for t in np.linspace(0, 1, points)]


def barrier(curve: Sequence[float]) -> float:
    """The most by which the losses rise above the chord between their ends. The ends count, so it is never negative."""
    return float(np.max(curve - np.linspace(curve[0], curve[-1], len(curve))))
