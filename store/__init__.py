"""A run on disk: its identity, checkpoints and log; and weights from elsewhere."""
