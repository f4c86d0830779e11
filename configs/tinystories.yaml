# TinyStories, validated on its own split. Its short documents put several in each row.
data: roneneldan/TinyStories
val_split: validation
tokenizer: gpt2
