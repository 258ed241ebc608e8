"""Flax NNX modules. They know logical axis names, and nothing else about devices."""
