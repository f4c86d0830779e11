# FineWeb as ready GPT-2 shards of 100M tokens. Only those that cover max_tokens are downloaded.
data: kjj0/fineweb10B-gpt2
tokenizer: gpt2
max_tokens: 1710000000  # 124m.yaml trains on 1.70B: 18 shards and one to validate on, 3.8 GB
