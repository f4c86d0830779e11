"""Facts about a mask, found by evaluating its rule and never from its name."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from config import Config
from errors import UserError
from masks import MASKS, Layout, Mask


def layer_masks(cfg: Config) -> list[Mask]:
    """One mask for each layer. Layers with the same name share the object, and so its plan."""
    for name in cfg.pattern:
        if name not in MASKS:
            raise UserError(f"mask={name} is not in masks.py, which has {', '.join(MASKS)}")
    masks = {name: Mask(name, cfg.window, cfg.document_mask) for name in cfg.pattern}
    return [masks[cfg.pattern[layer % len(cfg.pattern)]] for layer in range(cfg.n_layer)]


def grid(size: int, first_key: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Every (q, k) of a piece of `size` tokens, a strip of queries at a time."""
    k = torch.arange(first_key, size, dtype=torch.int32, device=device)
    for q in k[-size:].split(512):
        yield q[:, None], k


def band(mask: Mask, block_size: int, device: torch.device) -> int | None:
    """n if every query sees just itself and the n - 1 keys before it, else None."""
    if mask.has_prefix:
        return None
    first_key = 0 if mask.document_mask else 1 - block_size
    keys = torch.arange(block_size, device=device)
    width = int(mask.allows(keys[-1:], keys, 1).sum())
    for q, k in grid(block_size, first_key, device):
        can_occur = q - k < block_size
        if ((mask.allows(q, k, 1) != ((k <= q) & (q - k < width))) & can_occur).any():
            return None
    return width


def probe(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """(q, k, P) that broadcast to a sample of the grid that is quick at any size."""
    q = (torch.arange(512) * (size - 1) // 511).unique().int()
    k = torch.arange(size, dtype=torch.int32)
    P = torch.tensor([1, min(2, size), size // 2 + 1], dtype=torch.int32)
    return q[:, None], k, P[:, None, None]


def fingerprint(masks: list[Mask], block_size: int) -> str:
    """Changes when a rule is edited to mean something else."""
    digest = hashlib.sha256()
    for mask in dict.fromkeys(masks):
        digest.update(mask.allows(*probe(block_size)).numpy().tobytes())
    return digest.hexdigest()[:16]


def keys_per_query(mask: Mask, layout: Layout, real: Tensor) -> float:
    """The mean number of keys that a query sees, over a sample of the `real` tokens."""
    row, query = real.nonzero()[:: max(1, int(real.sum()) // 509)].T[:, :, None]
    keys = torch.arange(real.shape[1])
    return float(mask.sees(layout, row, query, keys).sum() / len(row))
