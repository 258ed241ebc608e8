"""Text and records in, fixed-shape NumPy batches out."""
