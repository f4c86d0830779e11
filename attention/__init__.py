"""What follows from a mask's rule: its facts, kernels, tiles, KV cache and checks."""
