# The CPU demo, which is also what runs with no config: a starting point to copy and edit.
data: stdlib
tokenizer: bytes
n_layer: 3
n_head: 3
n_embd: 96
block_size: 512
window: 32
global_batch_size: 8
max_iters: 300
