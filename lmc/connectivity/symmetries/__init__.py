"""The ways in which a model's weights can change while its outputs do not."""
