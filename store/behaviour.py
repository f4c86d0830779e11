"""What a checkpoint's weights compute, so that an edit to the model cannot change it unnoticed."""

from functools import partial

import torch
from torch import Tensor

from attention.kernels import reference
from config import Config
from model import GPT

TOKENS, COLUMNS = 24, 256
TOLERANCE = 1e-4  # of the logits' size: far above float32's rounding, far below any real edit


@torch.no_grad()
def probe(cfg: Config, vocab_size: int, weights: dict[str, Tensor]) -> Tensor:
    """Some logits of a fixed text, in float32 on the CPU, at positions near and far."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = GPT(cfg, vocab_size).eval()
        model.load_state_dict(weights, assign=True)
        index = torch.arange(TOKENS)[None]
        tokens = (index * index * 7919 + 32) % vocab_size
        positions = torch.where(index < TOKENS // 2, index, index * cfg.block_size // TOKENS)
        attend = partial(reference, visible=index <= index.T)
        states = model.states(tokens, positions % cfg.block_size, [attend] * cfg.n_layer)
        return model.logits(states[0])[:, :: max(1, vocab_size // COLUMNS)].contiguous()


def deviation(now: Tensor, saved: Tensor) -> float:
    """The largest difference between two sets of logits; 0 if rounding explains it."""
    worst = float((now - saved).abs().nan_to_num(torch.inf).max())
    return worst if worst > TOLERANCE * (1 + float(saved.abs().max())) else 0.0
