"""From files to batches, with NumPy alone. `loader.open_data` is the way in.

A source is read in parts (`sources`), each part is tokenised once (`encoding`, `cache`), and rows are cut from the
tokens (`windows`, `packing`) in an order that depends only on the seed and the step (`order`).
"""
