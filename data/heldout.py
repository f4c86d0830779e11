"""The held-out targets that every arm is scored on."""

import hashlib

import numpy as np

from config import Config
from data.batches import count_tokens
from data.cache import say_once
from data.overlap import trained_spans
from data.packing import Rows, cut, shuffled, whole_pairs, with_splits
from data.prepare import Data
from system.errors import UserError

MOST_TRAINED = 0.9  # beyond this share, what is left is only what the search missed
FEW_PAIRS, FEW_SHARE = 5, 0.01  # that may be too long for block_size


def shuffled_pieces(
    bounds: np.ndarray, cfg: Config, rng: np.random.Generator, pairs: np.ndarray | None = None
) -> np.ndarray:
    n, size = len(bounds) - 1, cfg.block_size
    documents = shuffled(n, rng, 0, min(n, cfg.eval_tokens or n))
    if pairs is not None:
        return rng.permutation(whole_pairs(bounds, pairs, documents, size))
    starts, ends = bounds[documents], bounds[documents + 1]
    return rng.permutation(cut(starts, ends - starts, size, size))


def touching(pieces: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Whether more of the spans begin before each piece's end than end by its start."""
    starts, ends = np.sort(spans, axis=0).T
    begun = np.searchsorted(starts, pieces[:, 0] + pieces[:, 1])
    return begun > np.searchsorted(ends, pieces[:, 0], "right")


def validation_rows(pieces: np.ndarray, cfg: Config, rng: np.random.Generator) -> Rows:
    """The first `eval_tokens` of the pieces, each with a split."""
    size = cfg.block_size
    count = np.searchsorted(np.cumsum(pieces[:, 1]), cfg.eval_tokens or np.inf) + 1
    if pieces.shape[1] == 3:  # pairs bring their own
        return Rows(pieces[:count], size)
    if cfg.lookahead_scoring:
        return Rows(with_splits(pieces[:count], rng), size)
    # A split drawn from the piece's own length would make scoring a target depend on how much text
    # follows it. So each gets the split of another; one that ends before that has no suffix.
    other_lengths = np.roll(pieces[:, 1], 1) if len(pieces) > 1 else 1
    splits = 1 + (np.random.default_rng(1).random(len(pieces)) * other_lengths).astype(int)
    return Rows(np.column_stack([pieces, splits])[:count], size)


def require_pairs_fit(data: Data, cfg: Config) -> None:
    """A pair is never cut, so one that is longer than a row is left out."""
    sides = {"validation": data.val} | ({} if cfg.eval_only else {"training": data.train})
    lengths = {
        s: np.diff(c.bounds) - c.pairs[:, 0] for s, c in sides.items() if c.pairs is not None
    }
    counts = {side: int((n > cfg.block_size).sum()) for side, n in lengths.items()}
    if not any(counts.values()):
        return
    parts = (f"{counts[side]:,} of {len(n):,} {side}" for side, n in lengths.items())
    what = f"{' and '.join(parts)} pairs are longer than block_size={cfg.block_size}"
    way_out = f"--block_size={max(n.max() for n in lengths.values())} fits all"
    few = max(FEW_PAIRS, FEW_SHARE * sum(map(len, lengths.values())))
    if sum(counts.values()) > few or any(counts[side] == len(n) for side, n in lengths.items()):
        raise UserError(f"{what}; {way_out}")
    say_once(f"{what}, and are left out; {way_out}")


class HeldOut:
    """Pieces and splits that no seed, mask, batch size or number of ranks can change."""

    def __init__(self, data: Data, cfg: Config) -> None:
        require_pairs_fit(data, cfg)
        self.corpus, self.cfg, rng = data.val, cfg, np.random.default_rng(0)
        pieces = shuffled_pieces(data.val.bounds, cfg, rng, data.val.pairs)
        trained = touching(pieces, trained_spans(data, cfg))
        self.trained_share = np.average(trained, weights=pieces[:, 1])
        if not cfg.lookahead_scoring:  # else the targets are those of version 0.1
            if self.trained_share > MOST_TRAINED:
                whose = "this run or of init_from" if cfg.init_from else "this run"
                raise UserError(
                    f"{self.trained_share:.0%} of the validation text, {source(cfg)}, is also in "
                    f"the training data of {whose}; "
                    "take it out of data, or name text that was not trained on with --val_data"
                )
            pieces = pieces[~trained]
        packed = validation_rows(pieces, cfg, rng)
        self.rows = list(packed)
        identity = f"{data.val.fingerprint} {data.tokenizer.identity} {cfg.block_size}".encode()
        self.fingerprint = hashlib.sha256(identity + packed.pieces.tobytes()).hexdigest()[:16]

    def __str__(self) -> str:
        scored, cfg = f"{count_tokens(self.rows):,} of {self.corpus.bounds[-1]:,}", self.cfg
        text = f"{scored} held-out tokens, {source(cfg)}"
        if self.trained_share:
            fate = (
                "scored all the same (lookahead_scoring)" if cfg.lookahead_scoring else "left out"
            )
            text += f"; {self.trained_share:.1%} shares text with training, and is {fate}"
        return text


def source(cfg: Config) -> str:
    name = f"val_data={cfg.val_data}" if cfg.val_data else f"data={cfg.data}"
    return f"from {name}" + (f", val_split={cfg.val_split}" if cfg.val_split else "")
