"""The model families of transformers, each in a file named after its `model_type`."""
