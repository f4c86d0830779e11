"""The model's operations, each as its plain formula and as a shortcut for eager float32 on CPU.

On a GPU the compiler fuses the formula. On a CPU compiling costs more time than short runs take,
so the shortcuts in cpu_ops.py save the passes over memory by hand. Tests hold the two equal.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import cpu_ops
from cpu_ops import IGNORE, RMS_EPS


def shortcut(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def large(x: Tensor) -> bool:
    """Below this size, as in decoding, a shortcut's own overhead outweighs what it saves."""
    return shortcut(x) and x.numel() >= 2**14


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return cpu_ops.linear(x, weight, bias) if shortcut(x) else F.linear(x, weight, bias)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    if shortcut(a) and a.shape[1] >= 256:
        return torch.stack([cpu_ops.linear(x, y.T) for x, y in zip(a, b)])
    return a @ b


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    if not shortcut(x):
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, RMS_EPS)
    if torch.is_grad_enabled():
        return cpu_ops.RMSNorm.apply(x, weight)
    return (x * cpu_ops.inverse_rms(x)).mul_(weight)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: turns each pair of channels i and i + head_dim / 2."""
    if large(x):
        return cpu_ops.Rotate.apply(x, cos, sin)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def relu_squared(x: Tensor) -> Tensor:
    """May overwrite x."""
    return cpu_ops.ReluSquared.apply(x) if large(x) else F.relu(x).square()


def cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of the logits `x @ head.T`, and each position's part of it."""
    x, flat = x.flatten(0, 1), targets.flatten()
    if shortcut(x):
        total, each = cpu_ops.CrossEntropy.apply(x, head, flat, torch.is_grad_enabled())
    else:
        # Softmax ignores a shift. GPT-2's logits lie near -100, where bfloat16 steps by 0.5.
        head = head - head.detach().mean(0)
        # Tensor cores want a multiple of 64. The extra logits are cut off and never count.
        logits = F.linear(x, F.pad(head, (0, 0, 0, -len(head) % 64)))[:, : len(head)]
        each = F.cross_entropy(logits.float(), flat, ignore_index=IGNORE, reduction="none")
        total = each.sum()
    return total, each.detach().view_as(targets)
