"""The model's heavy operations. On a GPU each is the plain torch call, left to the compiler."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # the target of a position that carries no loss


def eager_on_cpu(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not eager_on_cpu(x) or x.numel() < 64 * x.shape[-1]:
        return F.linear(x, weight, bias)
    # A 1x1 convolution is the same product, but runs on oneDNN: twice MKL's speed on AMD.
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    y = F.conv2d(image, weight[:, :, None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of the logits `x @ head.T`, and each position's part of it."""
    x, flat = x.flatten(0, 1), targets.flatten()
    if eager_on_cpu(x):
        total, each = ChunkedCrossEntropy.apply(x, head, flat, torch.is_grad_enabled())
    else:
        # Tensor cores want a multiple of 64. The extra logits are cut off and never count.
        logits = F.linear(x, F.pad(head, (0, 0, 0, -len(head) % 64)))[:, : len(head)]
        each = F.cross_entropy(logits.float(), flat, ignore_index=IGNORE, reduction="none")
        total = each.sum()
    return total, each.detach().view_as(targets)


class ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient as soon as its logits exist, so that they are never all held."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, training: bool) -> Any:
        each = x.new_zeros(len(x))
        ctx.grads = dx, dhead = torch.zeros_like(x), torch.zeros_like(head)
        for rows in (targets != IGNORE).nonzero()[:, 0].split(max(256, 2**20 // len(head))):
            hit = torch.arange(len(rows)), targets[rows]
            log_p = F.linear(x[rows], head).log_softmax(-1)
            each[rows] = -log_p[hit]
            if training:
                dlogits = log_p.exp_()
                dlogits[hit] -= 1
                dx[rows] = dlogits @ head
                dhead.addmm_(dlogits.T, x[rows])
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dx, dhead = ctx.grads
        del ctx.grads
        return dx.mul_(grads[0]), dhead.mul_(grads[0]), None, None
