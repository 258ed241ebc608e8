"""From files to batches, with NumPy alone. `loader.open_data` is the way in, and `prompts.Prompter` for generation.

sources -> Record -> formats -> Example -> encode -> split_encoder -> token_cache -> rows -> collate -> Batch
"""
