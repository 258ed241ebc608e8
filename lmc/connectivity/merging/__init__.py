"""Making one model from several, which are read one at a time."""
