"""Model FLOP utilisation, counting only real tokens and the pairs that the masks allow."""

from attention.facts import keys_per_query
from attention.rule import Mask
from data.batches import Batches
from model import GPT
from system.machine import Machine


def share_of_peak(model: GPT, masks: list[Mask], batches: Batches, machine: Machine) -> float:
    """The MFU of one source token a second, judged by one step. 0 if the card's peak is unknown."""
    if not machine.peak_flops or machine.rank:
        return 0.0
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    per_token, flops = 6 * sum(p.numel() for p in [*matrices, model.head_weight]), 0.0
    for batch in batches:
        keys = {mask: keys_per_query(mask, batch.layout, batch.real) for mask in set(masks)}
        pairs = sum(keys[mask] for mask in masks)
        flops += int(batch.real.sum()) * (per_token + 12 * model.cfg.n_embd * pairs)
    return flops / batches.own_tokens / (machine.peak_flops * machine.world_size)
