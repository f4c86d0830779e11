# GPT-2 small's size (124M, and 39M more for the untied head) at 1,024 tokens. Stack a data config.
# The rates and batch are those of modded-nanogpt's tuned baseline, and have not been tuned on a GPU.
# Its embedding rate needs its norm after the embedding, so this model has one too. Muon's update of
# our one qkv matrix has the size of its three. It also caps the logits, which would not export,
# and trains the norms' gains faster.
tokenizer: gpt2
n_layer: 12
n_head: 6
n_embd: 768
embedding_norm: true
block_size: 1024
window: 256
global_batch_size: 512
micro_batch_size: 32
max_iters: 3250
muon_lr: 0.025
muon_momentum: 0.95
weight_decay: 0.05
embedding_lr: 0.7
learning_rate: 0.004
eval_interval: 250
eval_tokens: 10485760
