"""The parts of tools/bench.py. Import JAX and PyTorch only inside a side, which has a process of its own."""
