# GPT-2's architecture and optimiser, to stack after a size.
rope: false
norm: layer
qk_norm: false
activation: gelu
bias: true
tie_embeddings: true
optimizer: adamw
learning_rate: 6e-4
beta1: 0.9
weight_decay: 0.1
warmup_iters: 100
