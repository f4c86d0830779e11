"""The shortcuts behind ops.py. Nothing here changes a result, beyond rounding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

IGNORE = -100  # the target of a position that carries no loss
RMS_EPS = 1e-6
EPS_TENSOR = torch.tensor(RMS_EPS)
ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Sends large products to oneDNN, which is twice as fast as torch's default, MKL, on AMD."""
    if not ONEDNN or (weight.numel() < 2**18 and x.numel() * weight.shape[0] < 2**22):
        return F.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    # That call has no gradient. A 1x1 convolution is the same product, and has one.
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    y = F.conv2d(image, weight[:, :, None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def inverse_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(EPS_TENSOR, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = inverse_rms(x)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # LayerNorm's fused kernel with a mean of zero, less its term for the mean's gradient.
        (x, weight, scale), grad = ctx.saved_tensors, grads[0].contiguous()
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return dx.add_(scale * (grad @ (weight / len(weight)))[..., None]), dweight


class Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return turn(x, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return turn(grads[0], cos, sin, direction=-1), None, None


def turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    y = x * cos
    for half, other, sine in zip(y.chunk(2, -1), reversed(x.chunk(2, -1)), sin.chunk(2, -1)):
        half.addcmul_(other, sine, value=direction)
    return y


class ReluSquared(Function):
    """In place both ways: the MLP's hidden layer is the model's largest tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(relu := x.detach().relu_())
        return relu * relu

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (relu,) = ctx.saved_tensors
        return torch.addcmul(relu.new_zeros(()), relu, grads[0], value=2, out=relu)


class CrossEntropy(Function):
    """Takes each chunk's gradient as soon as its logits exist, so that they are never all held."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, training: bool) -> Any:
        # Only the scored rows, rounded up: oneDNN builds and keeps a kernel for each shape.
        scored = targets != IGNORE
        wanted = scored.argsort(descending=True, stable=True)[: -(-int(scored.sum()) // 256) * 256]
        each = x.new_zeros(len(x))
        if training:
            ctx.grads = dx, dhead = torch.zeros_like(x), x.new_zeros(head.T.shape)
        for rows in wanted.split(256 if len(head) > 4096 else 4096) if len(wanted) else ():
            states, counts = x[rows], scored[rows, None]
            hit = torch.arange(len(rows)), targets[rows].clamp(min=0)
            log_p = linear(states, head)
            torch.log_softmax(log_p, -1, out=log_p)
            each[rows] = -log_p[hit] * counts[:, 0]
            if training:
                dlogits = log_p.clamp_(min=-60).exp_()  # denormal numbers would be slow
                dlogits[hit] -= 1
                dx[rows] = linear(dlogits, head.T) * counts
                dhead += linear((states * counts).T.contiguous(), dlogits.T)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dx, dhead = ctx.grads
        del ctx.grads
        return dx.mul_(grads[0]), dhead.mul_(grads[0]).T, None, None
