"""The kinds of attention, one to a file."""
