"""Importing a file registers what is in it."""

from lmc_example import differential, flashcards, focal, lion, weight_rank

__all__ = ["differential", "flashcards", "focal", "lion", "weight_rank"]
