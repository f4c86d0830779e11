# Attention crosses documents and positions run along the row, as in nanoGPT.
document_mask: false
