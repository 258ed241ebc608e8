"""The kinds of feed-forward layer, one to a file."""
