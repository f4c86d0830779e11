"""Model FLOP utilisation, counting only real tokens and the pairs that the masks allow."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from attention.rule import Mask
from data.batches import Batches
from data.layout import Layout
from model import GPT


def keys_per_query(mask: Mask, layout: Layout, real: Tensor) -> float:
    """The mean number of keys that a query sees, over the heads and a sample of `real` tokens."""
    row, query = real.nonzero()[:: max(1, int(real.sum()) // 509)].T[:, :, None]
    h, keys = torch.arange(mask.heads)[:, None, None], torch.arange(real.shape[1])
    visible = mask.sees(layout, row, h, query, keys)
    return float(visible.expand(mask.heads, len(row), -1).sum() / (mask.heads * len(row)))


def share_of_peak(model: GPT, masks: list[Mask], batches: Batches) -> Callable[[int], float]:
    """For a step, the MFU of one source token a second, judged by `batches`; 0 if unknown."""
    cfg, machine = model.cfg, batches.machine
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    per_token = 6 * sum(p.numel() for p in [*matrices, model.head_weight])
    changes = any(mask.asks("progress") for mask in masks)

    @lru_cache(1)
    def at(progress: float) -> float:
        flops = 0.0
        for batch in batches if machine.peak_flops else ():
            layout = batch.layout.at(progress)
            keys = {mask: keys_per_query(mask, layout, batch.real) for mask in set(masks)}
            pairs = sum(keys[mask] for mask in masks)
            flops += int(batch.real.sum()) * (per_token + 12 * cfg.n_head * cfg.head_dim * pairs)
        return flops / batches.own_tokens / ((machine.peak_flops or 1) * machine.world_size)

    return lambda step: at(cfg.progress_at(step - 1) if changes else 1.0)
