# The model of 124m.yaml at 8,192 tokens, with as many tokens in a step. Stack a data config.
tokenizer: gpt2
n_layer: 12
n_head: 6
n_embd: 768
embedding_norm: true
block_size: 8192
window: 1024
global_batch_size: 64
micro_batch_size: 4
max_iters: 3250
muon_lr: 0.025
muon_momentum: 0.95
weight_decay: 0.05
embedding_lr: 0.7
learning_rate: 0.004
eval_interval: 250
eval_tokens: 10485760
