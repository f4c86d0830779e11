# Recall the value of one of 8 to 16 keys. A window that cannot reach the key has to guess.
data: task:recall
task_size: 16
suffix_loss: true  # the prompt is random, so only the answer can be learned
window: 4
n_layer: 2
n_head: 2
n_kv_head: 1  # the start then looks for the last token alone, as a key is, and not the last two
n_embd: 64
block_size: 36  # 2 x task_size + 4
global_batch_size: 32
micro_batch_size: 32
max_iters: 600
muon_lr: 0.01
eval_interval: 100
log_interval: 50
