# The CPU demo, tuned for the least time: a starting point to copy and edit.
data: stdlib
tokenizer: bytes
n_layer: 2
n_head: 3
n_embd: 96
block_size: 512
window: 32
global_batch_size: 8
max_iters: 340
learning_rate: 0.02
decay_fraction: 0.5
eval_interval: 68
