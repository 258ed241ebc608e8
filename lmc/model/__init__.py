"""Flax NNX modules, which know of devices only the logical axes; and the choice of their kernels."""
