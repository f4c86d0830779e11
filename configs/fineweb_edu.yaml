# FineWeb-Edu's 10B-token sample: about 20 GB of shards. Add --max_tokens=1e9 for a part of it.
data: HuggingFaceFW/fineweb-edu
subset: sample-10BT
tokenizer: gpt2
val_fraction: 0.001
