"""The optimisers, one to a file."""
