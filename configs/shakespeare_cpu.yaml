# Reaches the loss of nanoGPT's CPU quick start, at its context, with a model of a third the size.
# Run with --data=tinyshakespeare.txt.
n_layer: 2
n_head: 3
n_embd: 96
block_size: 64
global_batch_size: 24
micro_batch_size: 24
max_iters: 140
muon_momentum: 0.8
learning_rate: 0.015
decay_fraction: 0.55
eval_interval: 0
eval_tokens: 0
