"""The kernel for any device and mask: SDPA per tile of queries, over only the keys it can see."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention import facts
from attention.facts import TILE
from attention.rule import Mask
from data.layout import Layout
from system.machine import send

SHORT_ROW = 256  # up to here, one call for all rows saves more than a tight fit to each row


class Tile(NamedTuple):
    queries: tuple[slice, slice, slice]  # indexes (B, heads, T)
    keys: tuple[slice, slice, slice | Tensor]
    bias: Tensor  # (rows, 1, queries, keys): 0 or -inf


class Strip(NamedTuple):
    heads: slice
    keys: slice | list[int]
    start: int  # the first query
    visible: np.ndarray  # (rows, 1, queries, keys)


def plan(mask: Mask, layout: Layout, device: torch.device) -> list[Tile]:
    B, T = layout.position.shape
    tiles = []
    # With all rows taken together, the plan of one row also serves a batch of rows like it.
    for rows in [slice(None)] if T <= SHORT_ROW or B == 1 else [slice(b, b + 1) for b in range(B)]:
        # Neighbours with the same keys, as in a prefix, run faster as one tall tile.
        for (heads, keys), group in groupby(strips(mask, layout, rows), lambda strip: strip[:2]):
            _, _, starts, grids = zip(*group)
            visible = torch.from_numpy(np.concatenate(grids, 2))
            bias = send(torch.where(visible, 0.0, -torch.inf), device)
            queries = slice(starts[0], starts[0] + bias.shape[2])
            index = keys if isinstance(keys, slice) else send(torch.tensor(keys), device)
            tiles.append(Tile((rows, heads, queries), (rows, heads, index), bias))
    return tiles


def strips(mask: Mask, layout: Layout, rows: slice) -> Iterator[Strip]:
    """For each run of queries, and of heads that agree there: the mask on just the keys seen."""
    B, T = layout.position.shape
    row, index, progress = torch.arange(B)[rows], facts.span(0, T), float(layout.progress)
    starts = (index - layout.position[rows]).numpy()
    prefixes = layout.prefix[rows].numpy()
    first, prefix_end = starts.min(0), (starts + prefixes).max(0)
    width = facts.band(mask, progress)
    for lo, hi in spans(first):
        start = int(first[lo])
        left = max(start if mask.document_mask else 0, lo - (width or T) + 1)
        keys = np.arange(left, max(hi, prefix_end[hi - 1]), dtype=np.int32)  # the rest are targets
        if len(starts) > 1 or first[hi - 1] != start or mask.reads_tokens:
            visible = mask.grid(layout, row, index[lo:hi], torch.from_numpy(keys)).numpy()
        elif width:  # from here on the queries share a piece, and the rule alone decides
            keys = keys[: hi - left]
            visible = facts.band_tile(width)[..., : hi - lo, width - 1 - (lo - left) :][
                ..., : len(keys)
            ]
        else:
            keys = start + facts.candidates(mask, lo - start, keys - start, progress)
            q, k = index[lo - start : hi - start], torch.from_numpy(keys - start)
            visible = facts.in_piece(mask, q, k, progress, int(prefixes[0, lo])).numpy()[None]
        by_head = visible.swapaxes(0, 1)
        edges = [h for h in range(1, len(by_head)) if (by_head[h] != by_head[h - 1]).any()]
        for h, end in pairwise([0, *edges, mask.heads]):
            yield trimmed(slice(h, end) if edges else slice(None), keys, lo, visible[:, h : h + 1])


def trimmed(heads: slice, keys: np.ndarray, lo: int, visible: np.ndarray) -> Strip:
    seen = np.flatnonzero(visible.any((0, 1, 2)))
    a, b = int(seen[0]), int(seen[-1])
    if keys[b] - keys[a] == b - a and b - a < len(seen) + TILE:
        return Strip(heads, slice(int(keys[a]), int(keys[b]) + 1), lo, visible[..., a : b + 1])
    # A wide gap, as between sink tokens and a window, is worth a gather.
    return Strip(heads, keys[seen].tolist(), lo, visible[..., seen])


def spans(piece_start: np.ndarray) -> Iterator[tuple[int, int]]:
    """Runs of up to TILE queries, ending where a piece does if one ends nearby."""
    lo, T = 0, len(piece_start)
    while lo < T:
        hi = min(lo + TILE, T)
        if hi < T and piece_start[hi] > lo:
            hi = int(piece_start[hi])
        yield lo, hi
        lo = hi


def attend(q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile], enable_gqa: bool) -> Tensor:
    sdpa = partial(F.scaled_dot_product_attention, enable_gqa=enable_gqa)
    with without_cudnn():
        if len(tiles) == 1:
            return sdpa(q, k[tiles[0].keys], v[tiles[0].keys], tiles[0].bias.to(q.dtype))
        return TiledAttention.apply(q, k, v, tiles, sdpa)


def without_cudnn() -> AbstractContextManager:
    """For SDPA on shapes that keep changing, for each of which cuDNN would make a new plan."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends) if torch.cuda.is_initialized() else nullcontext()


class TiledAttention(torch.autograd.Function):
    """Adds each tile's gradients in place; autograd would fill a row of zeros for every tile."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile], sdpa: Any) -> Tensor:
        out, training = torch.empty_like(q), any(ctx.needs_input_grad)
        ctx.graphs, ctx.like = [], (q.detach(), k.detach(), v.detach())
        q, k, v = ctx.like
        for tile in tiles:
            parts = [
                x.requires_grad_(training) for x in (q[tile.queries], k[tile.keys], v[tile.keys])
            ]
            with torch.enable_grad():
                y = sdpa(*parts, tile.bias.to(q.dtype))
            out[tile.queries] = y
            ctx.graphs.append((tile, parts, y))
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        totals = [torch.zeros_like(x) for x in ctx.like]
        for tile, parts, y in ctx.graphs:
            of_parts = torch.autograd.grad(y, parts, grads[0][tile.queries])
            for total, where, grad in zip(totals, (tile.queries, tile.keys, tile.keys), of_parts):
                total[where] += grad
        del ctx.graphs, ctx.like
        return *totals, None, None
