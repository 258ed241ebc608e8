"""Linear mode connectivity: the symmetries of a model's weights, and aligning, interpolating and merging models."""
