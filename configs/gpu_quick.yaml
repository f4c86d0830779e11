# A comparison for one GPU, with no download: 11M parameters on the Python source of torch itself.
#     python compare.py configs/gpu_quick.yaml --out_dir=out/quick
data: package:torch
val_fraction: 0.03
n_layer: 6
n_head: 6
n_embd: 384
block_size: 1024
window: 64
global_batch_size: 32
micro_batch_size: 32
max_iters: 800
muon_lr: 0.02
learning_rate: 0.004
eval_interval: 100
eval_tokens: 524288
