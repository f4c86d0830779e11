# Attention crosses documents and positions run along the row, as in nanoGPT.
mask: causal
document_mask: false
