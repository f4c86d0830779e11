# The CPU demo: a starting point to copy and edit. Its last three lines differ from the defaults.
data: stdlib
tokenizer: bytes
n_layer: 3
n_head: 3
n_embd: 96
block_size: 512
window: 32
global_batch_size: 8
max_iters: 210
learning_rate: 0.02
decay_fraction: 0.5
