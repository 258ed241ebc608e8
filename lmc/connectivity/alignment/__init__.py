"""Choosing and fitting the symmetries that bring one model close to another."""
