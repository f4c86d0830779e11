"""How the model's large products are carried out. The formulas themselves are in model.py."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from model import GPT

IGNORE = -100  # the target of a position that carries no loss
ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE = 2**18  # numbers in a weight
CHUNK, LARGE_VOCABULARY = 256, 4096  # positions whose logits a CPU holds at once, and from when


def autocast_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def residual_dtype(x: Tensor) -> torch.dtype:
    """bfloat16 halves the residual stream's memory traffic. float16 has too little range for it."""
    return torch.bfloat16 if autocast_dtype(x) == torch.bfloat16 else x.dtype


def eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Product(torch.autograd.Function):
    """x @ weight.T by oneDNN, whose call has no gradient. Each gradient is such a product too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn(x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), grad = ctx.saved_tensors, grads[0].flatten(0, -2)
        rows = x.flatten(0, -2)
        if not AVX512:  # then oneDNN gains only in the forward pass
            return (grad @ weight).view_as(x), grad.T @ rows
        of_x = onednn(grad, weight.T).view_as(x)
        if grad.shape[1] < rows.shape[1]:  # the left side is copied, so let it be the narrower
            return of_x, onednn(grad.T.contiguous(), rows.T)
        return of_x, onednn(rows.T.contiguous(), grad.T).T


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. Large products on a CPU go to oneDNN, which beats torch's default, MKL, on AMD."""
    if x.numel() == x.shape[-1] and weight.stride(0) == 1 and eager_cpu(x):
        return by_thread(x, weight, bias)
    large = weight.numel() >= LARGE or x.numel() * weight.shape[0] >= 2**22
    if not (large and ONEDNN and eager_cpu(x) and autocast_dtype(x) == torch.float32):
        return F.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return onednn(x, weight, bias)
    if not AVX512 and weight.numel() < 2**22:  # then MKL is as quick, and needs no copy
        return F.linear(x, weight, bias)
    y = Product.apply(x, weight)
    return y if bias is None else y + bias


def by_thread(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For one token, whose time is that of reading the weight: each thread streams a run of it."""
    outputs, inputs = weight.shape
    parts = math.gcd(torch.get_num_threads(), inputs)
    y = torch.bmm(x.reshape(parts, 1, -1), weight.T.view(parts, -1, outputs)).sum(0)
    return (y if bias is None else y + bias).view(*x.shape[:-1], outputs)


def lay_out_for_decoding(model: "GPT", dtype: torch.dtype) -> None:
    """Casts once, and not for every token. `by_thread` wants each input's weights together."""
    layers = [layer.to(dtype) for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    for weight in (model.head_weight, *(layer.weight for layer in layers)):
        if weight.is_cpu and dtype == torch.float32 and weight.numel() >= LARGE:
            weight.data = weight.data.T.contiguous().T


def bmm(a: Tensor, b: Tensor) -> Tensor:
    if eager_cpu(a) and a.shape[1] >= 256:
        return torch.stack([linear(x, y.T) for x, y in zip(a, b)])
    return a @ b


def unembed(states: Tensor, head: Tensor) -> Tensor:
    """states @ head.T in float32. Compiled, it has spare columns up to a multiple of 64.

    Tensor cores and vector loads both need that width. `scored_losses` sets the spare logits to
    -inf, where cutting them off would make every load a scalar one.
    """
    states, spare = states.float(), -len(head) % 64 if torch.compiler.is_compiling() else 0
    if autocast_dtype(states) == torch.float32:
        return linear(states, F.pad(head, (0, 0, 0, spare)) if spare else head)
    # GPT-2's logits lie near -100, where bfloat16 steps by 0.5: keep what they share in float32.
    mean = head.detach().mean(0)
    shared = (states * mean).sum(-1, keepdim=True)
    return F.linear(states, F.pad(head - mean, (0, 0, 0, spare))).float() + shared


def scored_losses(model: "GPT", states: Tensor, targets: Tensor) -> Tensor:
    logits = model.logits(states)
    if logits.shape[1] > model.vocab_size:
        spare = torch.arange(logits.shape[1], device=logits.device) >= model.vocab_size
        logits = logits.masked_fill(spare, -torch.inf)
    return torch.where(targets == IGNORE, 0.0, model.loss(logits, targets.clamp(min=0)))


def summed_loss(model: "GPT", states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The model's loss on (B, T) targets: its sum, and each position's part, without gradient."""
    losses, states, flat = partial(scored_losses, model), states.flatten(0, 1), targets.flatten()
    if eager_cpu(states) and model.vocab_size > LARGE_VOCABULARY:
        weights = [p for p in model.parameters() if p.requires_grad and torch.is_grad_enabled()]
        total, each = InChunks.apply(losses, flat, states, *weights)
    else:
        each = losses(states, flat)
        total = each.sum()
    return total, each.detach().view_as(targets)


class InChunks(torch.autograd.Function):
    """Has autograd differentiate each chunk's loss at once, so the logits are never all held."""

    @staticmethod
    def forward(ctx: Any, losses: Callable, targets: Tensor, states: Tensor, *weights: Any) -> Any:
        # Only the scored positions, in whole chunks: oneDNN builds a kernel for each shape.
        scored = targets != IGNORE
        chunks = scored.argsort(descending=True, stable=True).split(CHUNK)
        each, training = torch.zeros(len(states)), bool(weights)
        grads: list[Any] = [torch.zeros_like(states), *(None for _ in weights)]
        for rows in [rows for rows in chunks if scored[rows[0]]] or chunks[:1]:
            x = states[rows].requires_grad_(training)
            with torch.set_grad_enabled(training):
                part = losses(x, targets[rows])
                total = part.sum()
            each[rows] = part
            if training:
                grads[0][rows], *new = torch.autograd.grad(total, [x, *weights], allow_unused=True)
                grads[1:] = [b if a is None else a.add_(b) for a, b in zip(grads[1:], new)]
        ctx.grads = grads
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(outer[0]) for grad in ctx.grads]
        del ctx.grads
        return None, None, *grads
