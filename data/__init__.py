"""Text to token shards to packed batches."""
