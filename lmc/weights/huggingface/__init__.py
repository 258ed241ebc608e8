"""Hugging Face models in and out, with no PyTorch. Start at `opening` and `export`."""
