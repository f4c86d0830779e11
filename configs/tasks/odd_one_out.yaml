# Name the one letter that does not come twice. It helps to read the prompt in both directions.
data: task:odd_one_out
task_size: 6
suffix_loss: true  # the prompt is random, so only the answer can be learned
window: 4
init: textbook
n_layer: 2
n_head: 4
n_embd: 64
block_size: 16  # 2 x task_size + 4
global_batch_size: 28  # about 32 examples
micro_batch_size: 28
max_iters: 1200
eval_interval: 200
log_interval: 100
