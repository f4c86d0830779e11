# OpenWebText, with the share that nanoGPT holds out. The held-out documents are not the same ones.
data: Skylion007/openwebtext
tokenizer: gpt2
val_fraction: 0.0005
