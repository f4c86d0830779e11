"""Muon for the blocks' matrices and AdamW for the rest, with the work divided among the ranks."""

from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from config import Config
from machine import Machine
from model import GPT
from ops import bmm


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
    # Each step multiplies x by a polynomial in its Gram matrix. Gathering those small square
    # factors first touches the wide x only twice; it needs float32.
    gram, factors = bmm(x, x.mT), list[Tensor]()
    for _ in range(5):
        if factors:
            gram = bmm(bmm(factors[0], gram), factors[0])
        factors.insert(0, bmm(gram, gram).mul_(c).add_(gram, alpha=b))
        factors[0].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(bmm, [*factors, x])


class Optimizer:
    """Every gradient is a view of one buffer, which one all-reduce sums over the ranks.

    Each parameter has an owner: the one rank that keeps its state, updates it and sends it round.
    """

    def __init__(self, model: GPT, cfg: Config, machine: Machine) -> None:
        self.cfg, self.machine = cfg, machine
        self.params = dict(sorted(model.named_parameters(), key=lambda item: item[1].shape))
        self.owner = {name: i % machine.world_size for i, name in enumerate(self.params)}

        sizes = [p.numel() for p in self.params.values()]
        self.gradient = torch.zeros(sum(sizes), device=machine.device)
        self.grads = {}
        for (name, p), part in zip(self.params.items(), self.gradient.split(sizes)):
            p.grad = self.grads[name] = part.view_as(p)

        self.state = {
            f"{name}.{moment}": torch.zeros_like(self.params[name])
            for name in self.params
            if self.owner[name] == machine.rank
            for moment in self.moments(name)
        }
        self.updates = 0  # fewer than the steps if float16 skipped some
        self.loss_scale = 2.0**16 if machine.dtype == torch.float16 else 1.0

    def in_block(self, name: str) -> bool:
        return name.startswith("blocks.") and self.params[name].ndim == 2

    def moments(self, name: str) -> list[str]:
        muon = self.cfg.optimizer == "muon" and self.in_block(name)
        return ["momentum"] if muon else ["mean", "square"]

    @torch.no_grad()
    def step(self, step: int) -> Tensor:
        """Applies and clears the gradient. Returns its norm, which stays on the device."""
        cfg, gradient = self.cfg, self.machine.sum(self.gradient)
        norm = torch.nn.utils.get_total_norm(self.grads.values()) / self.loss_scale
        if self.machine.dtype == torch.float16 and self.loss_scale > 1 and not norm.isfinite():
            self.loss_scale /= 2  # an overflow: skip this step, on every rank alike
            gradient.zero_()
            return torch.zeros_like(norm)
        # A non-finite norm turns the weights to NaN, which the next log line or save then reports.
        clip = ((cfg.grad_clip or torch.inf) / (norm + 1e-6)).clamp(max=1) + 0 * norm
        gradient *= clip / self.loss_scale

        self.updates += 1
        factor = rate_factor(cfg, step)
        by_shape, by_rate = defaultdict(list), defaultdict(list)
        for name, p in self.params.items():
            if f"{name}.momentum" in self.state:
                by_shape[p.shape].append(name)
            elif f"{name}.mean" in self.state:
                fast = "embedding" in name and cfg.optimizer == "muon" and not cfg.tie_embeddings
                rate = cfg.embedding_lr if fast else cfg.learning_rate
                by_rate[rate, cfg.weight_decay * self.in_block(name)].append(name)
        for names in by_shape.values():
            self.muon(names, cfg.muon_lr * factor)
        for (rate, decay), names in by_rate.items():
            self.adamw(names, rate * factor, decay)

        for name, p in self.params.items():
            self.machine.broadcast(p, self.owner[name])
        gradient.zero_()
        if self.machine.dtype == torch.float16 and self.updates % 2000 == 0:
            self.loss_scale *= 2
        return norm

    def muon(self, names: list[str], rate: float) -> None:
        """Matrices of one shape go through Newton-Schulz together."""
        beta, grads = self.cfg.muon_momentum, [self.grads[name] for name in names]
        for name, grad in zip(names, grads):
            grad.lerp_(self.state[f"{name}.momentum"].lerp_(grad, 1 - beta), beta)  # Nesterov
        updates = orthogonalise(torch.stack(grads))
        scale = max(1, updates.shape[1] / updates.shape[2]) ** 0.5
        for name, update in zip(names, updates):
            self.params[name].mul_(1 - rate * self.cfg.weight_decay).add_(
                update, alpha=-rate * scale
            )

    def adamw(self, names: list[str], rate: float, decay: float) -> None:
        # The function, since building torch's class imports the compiler: a second of start-up.
        adamw(
            [self.params[name] for name in names],
            [self.grads[name] for name in names],
            [self.state[f"{name}.mean"] for name in names],
            [self.state[f"{name}.square"] for name in names],
            [],
            list(self.gradient.new_full((len(names),), self.updates - 1)),
            fused=True,
            amsgrad=False,
            beta1=self.cfg.beta1,
            beta2=self.cfg.beta2,
            lr=rate,
            weight_decay=decay,
            eps=1e-10,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """All ranks call this, and rank 0 gets the whole state, whatever the number of ranks."""
        whole = {"updates": torch.tensor(self.updates), "loss_scale": torch.tensor(self.loss_scale)}
        for name, p in self.params.items():
            for key in (f"{name}.{moment}" for moment in self.moments(name)):
                tensor = self.state[key] if key in self.state else torch.empty_like(p)
                self.machine.broadcast(tensor, self.owner[name])
                if self.machine.rank == 0:
                    whole[key] = tensor.cpu()
        return whole

    def load_state_dict(self, whole: dict[str, Tensor]) -> None:
        self.updates = int(whole["updates"])
        if self.machine.dtype == torch.float16 and whole["loss_scale"] > 1:
            self.loss_scale = float(whole["loss_scale"])
        for key, tensor in self.state.items():
            tensor.copy_(whole[key])
