"""From files to batches, with NumPy alone. `loader.open_data` is the way in.

Each source (`sources`) has a part for each split (`splits`). A part is tokenised once (`encoding`, `cache`), and rows
are cut from its tokens (`split_rows`, `windows`, `packing`) in an order that depends only on the seed and the step
(`order`). `prompts` and `questions` lay the same records out for generation.
"""
