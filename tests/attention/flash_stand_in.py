"""CPU kernels for the two flash operators, so that torch's real varlen_attn wrapper runs here.

They refuse what the CUDA kernel refuses or silently gets wrong.
"""

from itertools import pairwise

import torch
from helpers import attention_by_formula


def checked_mask(q, k, v, cu_q, cu_k, max_q, is_causal, left, right):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert (
        q.ndim == 3 and q.shape[-1] % 8 == 0 and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    )
    assert cu_q.dtype == torch.int32 and cu_q.is_contiguous() and torch.equal(cu_q, cu_k)
    assert cu_q[0] == 0 and cu_q[-1] == len(q), "tokens outside the offsets get NaN gradients"
    assert 0 < cu_q.diff().min() <= cu_q.diff().max() <= max_q
    visible = torch.zeros(len(q), len(q), dtype=torch.bool)
    for lo, hi in pairwise(cu_q.tolist()):
        visible[lo:hi, lo:hi] = True
    if is_causal or right >= 0:
        visible = visible.tril(0 if is_causal else right)
    if left >= 0:
        visible = visible.triu(-left)  # left + 1 keys
    return visible


def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, **options):
    window = options["window_size_left"], options["window_size_right"]
    visible = checked_mask(q, k, v, cu_q, cu_k, max_q, is_causal, *window)
    y = attention_by_formula(*(x.float()[None] for x in (q, k, v)), visible)[0]
    unused = [torch.empty(0) for _ in range(3)]
    return y.to(q.dtype).contiguous(), torch.zeros(q.shape[1], len(q)), *unused


def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_, **options):
    window = options["window_size_left"], options["window_size_right"]
    visible = checked_mask(q, k, v, cu_q, cu_k, max_q, is_causal, *window)
    # Written out, since autograd is off inside an operator.
    g, Q, K, V = (x.float().transpose(0, 1) for x in (grad, q, k, v))
    scale = q.shape[-1] ** -0.5
    p = (Q @ K.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1)
    dp = g @ V.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
    return tuple(x.transpose(0, 1).to(q.dtype).contiguous() for x in (ds @ K, ds.mT @ Q, p.mT @ g))


LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("_flash_attention_forward", forward, "CPU")
LIBRARY.impl("_flash_attention_backward", backward, "CPU")
