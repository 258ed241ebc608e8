"""Changes of weights that keep a model's function: their groups, and the places on which they act."""
