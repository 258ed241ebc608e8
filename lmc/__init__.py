"""A JAX/Flax trainer for transformer research."""
