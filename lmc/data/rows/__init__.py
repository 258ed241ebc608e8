"""Cutting and packing tokens into rows, in an order that depends only on the seed and the step."""
