"""The held-out targets that every arm is scored on."""

import hashlib

import numpy as np

from config import Config
from data.batches import count_tokens
from data.packing import Rows, cut, shuffled, with_splits
from data.prepare import Data


def validation_rows(bounds: np.ndarray, cfg: Config) -> Rows:
    """Pieces and splits that no seed, mask, batch size or number of ranks can change."""
    rng, n, size = np.random.default_rng(0), len(bounds) - 1, cfg.block_size
    documents = shuffled(n, rng, 0, min(n, cfg.eval_tokens or n))
    starts, ends = bounds[documents], bounds[documents + 1]
    pieces = rng.permutation(cut(starts, ends - starts, size, size))
    count = np.searchsorted(np.cumsum(pieces[:, 1]), cfg.eval_tokens or np.inf) + 1
    if cfg.lookahead_scoring:
        return Rows(with_splits(pieces[:count], rng), size)
    # A split drawn from the piece's own length would make scoring a target depend on how much text
    # follows it. So each gets the split of another; one that ends before that has no suffix.
    other_lengths = np.roll(pieces[:, 1], 1) if len(pieces) > 1 else 1
    splits = 1 + (np.random.default_rng(1).random(len(pieces)) * other_lengths).astype(int)
    return Rows(np.column_stack([pieces, splits])[:count], size)


class HeldOut:
    def __init__(self, data: Data, cfg: Config) -> None:
        self.corpus, packed = data.val, validation_rows(data.val.bounds, cfg)
        self.rows = list(packed)
        identity = f"{data.val.fingerprint} {cfg.tokenizer} {cfg.block_size}".encode()
        self.fingerprint = hashlib.sha256(identity + packed.pieces.tobytes()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{count_tokens(self.rows):,} of {self.corpus.bounds[-1]:,} held-out tokens"
