"""Whole experiments: which runs a study has, measuring them once, and its tables."""
