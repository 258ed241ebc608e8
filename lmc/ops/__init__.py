"""Functions on arrays, with no parameters. Fast paths and parallelism live here."""
