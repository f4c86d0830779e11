"""Facts about a mask, found once by evaluating its rule and never from its name."""

import hashlib
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from attention import proof
from attention.rule import Mask
from attention.symbolic import throughout
from config import Config

TILE = 128  # queries that are taken together


def layer_masks(cfg: Config) -> list[Mask]:
    """One mask for each layer, proved to show no target."""
    masks = [Mask(cfg, layer) for layer in range(cfg.n_layer)]
    for mask in masks:
        proof.prove(mask, cfg.max_iters)
    return masks


def in_piece(mask: Mask, q: Tensor, k: Tensor, progress: float, P: int = 1) -> Tensor:
    """(heads, queries, keys), for a rule that reads no tokens."""
    given = scalars(mask.heads, P, progress)
    return mask.allows(q[:, None], k, **given).expand(mask.heads, len(q), len(k))


@lru_cache(8)
def scalars(heads: int, P: int, progress: float) -> dict[str, Tensor]:
    given = {"h": span(0, heads)[:, None, None], "P": torch.tensor(P, dtype=torch.int32)}
    return given | {"progress": torch.tensor(progress, dtype=torch.float32)}


def span(lo: int, hi: int) -> Tensor:
    return torch.arange(lo, hi, dtype=torch.int32)


def first_key(mask: Mask, hi: int) -> int:
    """The earliest key in the row of a query below `hi`: without the wall, before its piece."""
    return 0 if mask.document_mask else hi - mask.size - TILE


def in_band(q: Tensor, k: Tensor, n: int) -> Tensor:
    return (k <= q[:, None]) & (k > q[:, None] - n)


@lru_cache(16)
def band_tile(n: int) -> np.ndarray:
    """(1, 1, queries, keys): any TILE queries of a band, with the n - 1 keys before them."""
    return in_band(span(0, TILE), span(1 - n, TILE), n).numpy()[None, None]


def band(mask: Mask, progress: float) -> int | None:
    """n if every query sees just itself and the n - 1 keys before it, else None."""
    if mask.asks("P") or mask.reads_tokens:
        return None
    return band_at(mask, progress if mask.asks("progress") else 1.0)


@lru_cache(256)
def band_at(mask: Mask, progress: float) -> int | None:
    T, last = mask.size, mask.size - 1
    n = int(in_piece(mask, span(last, T), span(0, T), progress)[0].sum())
    near = [(0, 0), (last, last), (last, T - n), (n - 1, 0) if mask.document_mask else (0, 1 - n)]
    far = [
        (last, 0),
        (last, last - n),
        *([(n, 0)] if mask.document_mask else [(0, -n), (0, -last)]),
    ]
    if throughout(mask, near, progress) and (n == T or throughout(mask, far, progress) is False):
        return n
    for q in span(0, T).split(TILE):  # the rule's form does not tell, so try every pair
        k = span(first_key(mask, int(q[-1]) + 1), int(q[-1]) + 1)
        differs = in_piece(mask, q, k, progress) != in_band(q, k, n)
        if (differs & in_band(q, k, T)).any():
            return None
    return n


def candidates(mask: Mask, lo: int, keys: np.ndarray, progress: float) -> np.ndarray:
    """The keys, less a run that none of the TILE queries from `lo` on can see in any batch."""
    if n := band(mask, progress):
        return keys[keys > lo - n]
    if lo < 8 * TILE or mask.asks("P", "progress") or mask.reads_tokens:
        return keys
    a, b = widest_gap(mask, lo)
    return keys[(keys < a) | (keys >= b)]


@cache
def widest_gap(mask: Mask, lo: int) -> tuple[int, int]:
    hi = min(lo + TILE, mask.size)
    k = span(first_key(mask, hi), hi)
    seen = k.numpy()[in_piece(mask, span(lo, hi), k, 1.0).numpy().any((0, 1))]
    seen = np.concatenate([[int(k[0]) - 1], seen])
    i = np.diff(seen).argmax()
    return int(seen[i]) + 1, int(seen[i + 1])


def fingerprint(cfg: Config) -> str:
    """Changes when a rule is edited to mean something else. Format 1 kept the first half."""
    on_grid, anywhere, T = hashlib.sha256(), hashlib.sha256(), cfg.block_size
    queries = (torch.arange(512) * (T - 1) // 511).unique().int()
    for mask in dict.fromkeys(layer_masks(cfg)):
        for P in (1, min(2, T), T // 2 + 1) if mask.asks("P") else (1,):
            for q in () if mask.reads_tokens else queries.split(32):
                on_grid.update(in_piece(mask, q, span(0, T), 1.0, P).numpy().tobytes())
        for points in proof.scattered(mask):
            anywhere.update(mask.allows(**points).numpy().tobytes())
    return on_grid.hexdigest()[:16] + anywhere.hexdigest()[:16]
