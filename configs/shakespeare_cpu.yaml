# The model and context of nanoGPT's CPU quick start. Run with --data=tinyshakespeare.txt.
n_layer: 4
n_head: 4
n_embd: 128
block_size: 64
global_batch_size: 16
micro_batch_size: 16
max_iters: 150
muon_momentum: 0.8
decay_fraction: 0.55
eval_interval: 0
eval_tokens: 0
