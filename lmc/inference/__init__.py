"""Using a model: scoring and generation."""
