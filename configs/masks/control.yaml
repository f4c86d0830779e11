# Causal attention on a prefix-LM's targets: it separates the mask from having fewer targets.
mask: causal
suffix_loss: true
