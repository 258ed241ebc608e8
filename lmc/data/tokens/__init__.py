"""Data that is already token ids: the shards of `lmc prepare` and other tools' files, read in place and in blocks."""
