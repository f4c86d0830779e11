# The size of nanoGPT's character-level Shakespeare model, for one GPU. Run with --data=FILE.
# Its rates have not been tuned. It overfits, so sample from best.safetensors.
n_layer: 6
n_head: 6
n_embd: 384
block_size: 256
dropout: 0.2
global_batch_size: 64
micro_batch_size: 64
max_iters: 1000
muon_lr: 0.02
learning_rate: 0.004
weight_decay: 0.1
eval_tokens: 0
