# The data of Ewer et al., "ENTP: Encoder-only Next Token Prediction", on a smaller model.
# Compare with --arms=causal,every_prefix, at task_examples of 1250, 2500 and 5000.
data: task:addition
task_size: 3
task_examples: 2500
task_val_examples: 1000
stride: 1
init: textbook
n_layer: 3
n_head: 4
n_embd: 64
block_size: 13  # 3 x task_size + 4
global_batch_size: 64
micro_batch_size: 64
max_iters: 1500
muon_lr: 0.02
weight_decay: 0.3
eval_interval: 250
log_interval: 50
