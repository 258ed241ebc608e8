"""Where data lies. Each source has splits, and a split yields records or chunks of one text."""
