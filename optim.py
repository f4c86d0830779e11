"""Which optimiser updates which weights, the rate's schedule, and Muon."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from config import Config
from model import GPT
from system.ops import bmm


def parameter_groups(model: GPT, cfg: Config) -> list[dict[str, Any]]:
    """Each group names its optimiser, which may be any torch.optim class, and its arguments."""
    matrices, embeddings, rest = [], [], []
    for name, p in model.named_parameters():
        if name.startswith("blocks.") and p.ndim == 2:
            matrices.append(p)
        elif "embedding" in name and cfg.optimizer == "muon" and not cfg.tie_embeddings:
            embeddings.append(p)
        else:
            rest.append(p)

    muon = dict(optimizer=Muon, lr=cfg.muon_lr, momentum=cfg.muon_momentum)
    betas = cfg.beta1, cfg.beta2
    adamw = dict(optimizer=AdamW, lr=cfg.learning_rate, betas=betas, eps=1e-10, fused=True)
    for_matrices = muon if cfg.optimizer == "muon" else adamw
    return [
        dict(for_matrices, params=matrices, weight_decay=cfg.weight_decay),
        dict(adamw, params=embeddings, weight_decay=0.0, lr=cfg.embedding_lr),
        dict(adamw, params=rest, weight_decay=0.0),
    ]


def rate_factor(cfg: Config, step: int) -> float:
    """A linear rise, a constant stretch, and a linear fall to zero. `step` counts from 0."""
    rise = (step + 1) / (cfg.warmup_iters + 1)
    fall = (cfg.max_iters - step) / max(cfg.decay_fraction * cfg.max_iters, 1)
    return min(rise, 1.0, fall)


def orthogonalise(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring the singular values of each (n, rows, columns) near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    a, b, c = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, as in torch.optim.Muon
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(5):
        gram = bmm(x, x.mT)
        x = a * x + bmm(b * gram + c * bmm(gram, gram), x)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. torch.optim.Muon is the same, but slow on a CPU."""

    def __init__(self, params: Iterable, lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(params, dict(lr=lr, momentum=momentum, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr, beta = group["lr"], group["momentum"]
            by_shape = defaultdict(list)  # matrices of one shape go through Newton-Schulz together
            for p in group["params"]:
                if p.grad is not None:
                    if not self.state[p]:
                        self.state[p]["momentum"] = torch.zeros_like(p)
                    momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - beta)
                    by_shape[p.shape].append((p, p.grad.lerp(momentum, beta)))
            for (rows, columns), pairs in by_shape.items():
                weights, directions = zip(*pairs)
                for p, update in zip(weights, orthogonalise(torch.stack(directions))):
                    p.mul_(1 - lr * group["weight_decay"])
                    p.add_(update, alpha=-lr * max(1, rows / columns) ** 0.5)
