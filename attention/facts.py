"""Facts about a mask, found by evaluating its rule and never from its name."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from attention.rule import Mask
from config import Config
from data.layout import Layout
from masks import MASKS
from system.errors import UserError


def layer_masks(cfg: Config) -> list[Mask]:
    """One mask for each layer. Layers with the same name share the object, and so its plan."""
    for name in cfg.pattern:
        if name not in MASKS:
            raise UserError(f"mask={name} is not in masks.py, which has {', '.join(MASKS)}")
    masks = {name: Mask(name, cfg.window, cfg.document_mask) for name in cfg.pattern}
    for mask in masks.values():
        check_rule(mask, cfg.block_size)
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


def check_rule(mask: Mask, block_size: int) -> None:
    q, k, P = probe(block_size)
    try:
        visible = mask.allows(q, k, P)
        if visible.dtype != torch.bool:
            raise TypeError(f"it gives {visible.dtype}, not truth values")
    except (RuntimeError, TypeError, AttributeError) as error:
        raise UserError(
            f"`{mask.name}` in masks.py failed ({error}); it takes tensors q and k, and W or P "
            "if it names them, so write &, | and ~ for and, or and not"
        ) from None
    q, k, P, visible = torch.broadcast_tensors(q, k, P if mask.has_prefix else P * 0 + 1, visible)
    for wrong, problem, way_out in (
        (visible & (k > q) & (k >= P), "sees a target", "allow only k <= q, or k < P in a prefix"),
        (~visible & (k == q), "cannot see itself", "allow k == q"),
    ):
        if wrong.any():
            raise UserError(
                f"under mask={mask.name}, query {q[wrong][0]} {problem} (key {k[wrong][0]}, "
                f"P = {P[wrong][0]}); in masks.py, {way_out}"
            )


def fingerprint(cfg: Config) -> str:
    """Changes when a rule is edited to mean something else. Format 1 kept the first half."""
    size, inside, before = cfg.block_size, hashlib.sha256(), hashlib.sha256()
    q, k, P = probe(size)
    for mask in dict.fromkeys(layer_masks(cfg)):
        inside.update(mask.allows(q, k, P).numpy().tobytes())
        if not mask.document_mask:
            before.update(mask.allows(q, k - size, P).numpy().tobytes())
    return inside.hexdigest()[:16] + before.hexdigest()[:16]


def keys_per_query(mask: Mask, layout: Layout, real: Tensor) -> float:
    """The mean number of keys that a query sees, over a sample of the `real` tokens."""
    row, query = real.nonzero()[:: max(1, int(real.sum()) // 509)].T[:, :, None]
    keys = torch.arange(real.shape[1])
    return float(mask.sees(layout, row, query, keys).sum() / len(row))
