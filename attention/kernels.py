"""From a mask to a kernel.

A planner looks at one micro-batch's layout, outside any compiled region, and returns the function
that all layers with that mask then call on q, k and v of shape (B, T, heads, head_dim).
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import tiles
from attention.rule import Mask
from data.layout import Layout
from model import Attend
from system.machine import send

SMALL_FLEX_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1, "fwd_num_warps": 4}
SMALL_FLEX_TILES |= {f"bwd_BLOCK_{tile}": 16 for tile in ("M1", "N1", "M2", "N2")}
SMALL_FLEX_TILES |= {"bwd_num_stages": 1, "bwd_num_warps": 4}


def heads_first(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return kernel(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options).transpose(1, 2)


def repeat_heads(x: Tensor, n_head: int) -> Tensor:
    return x if x.shape[2] == n_head else x.repeat_interleave(n_head // x.shape[2], dim=2)


def weights(q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    """(B, heads, queries, keys), as `visible` is."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, repeat_heads(k, q.shape[2])) / q.shape[-1] ** 0.5
    return (scores + torch.where(visible, 0.0, -torch.inf)).softmax(-1)


def reference(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention written out, to check the others against."""
    v = repeat_heads(v, q.shape[2])
    return torch.einsum("bhqk,bkhd->bqhd", weights(q, k, visible).to(v.dtype), v)


def plan_dense(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    return partial(reference, visible=mask.dense(layout).to(device))


def plan_sdpa(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    return partial(heads_first, F.scaled_dot_product_attention, is_causal=True)


def plan_tiled(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    attend = partial(heads_first, tiles.attend, tiles=tiles.plan(mask, layout, device))
    if mask.heads == 1:
        return attend
    return lambda q, k, v: attend(q, repeat_heads(k, mask.heads), repeat_heads(v, mask.heads))


def varlen(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, left: int) -> Tensor:
    B, T, H, D = q.shape
    # Repeating the heads works on every torch; the flag for grouped heads is new in 2.13.
    q, k, v = (repeat_heads(x, H).reshape(B * T, H, D) for x in (q, k, v))
    return kernel(q, k, v, offsets, offsets, T, T, window_size=(left, 0)).view(B, T, H, D)


def plan_varlen(mask: Mask, layout: Layout, device: torch.device, width: int) -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    B, T = layout.position.shape
    starts = torch.arange(B) * T
    if mask.document_mask:
        starts = (layout.position.flatten() == 0).nonzero()[:, 0]
    offsets = send(torch.cat([starts, torch.tensor([B * T])]).int(), device)
    # One graph serves any number of pieces; padding to a fixed number would cost memory and time.
    torch._dynamo.maybe_mark_dynamic(offsets, 0)
    return partial(varlen, varlen_attn, offsets=offsets, left=-1 if width >= T else width - 1)


@cache
def flex_functions(compiled: bool) -> tuple[Callable, Callable]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not compiled:
        return create_block_mask, flex_attention
    # With fullgraph, too many recompilations raise, instead of falling back to dense scores.
    compile = partial(torch.compile, dynamic=False, fullgraph=True)
    return compile(create_block_mask), compile(flex_attention)


def plan_flex(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    create_block_mask, flex_attention = flex_functions(compiled=device.type == "cuda")
    on_device = Layout(*(send(column, device) for column in layout))

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.sees(on_device, row, head, query, key)

    B, T = layout.position.shape
    blocks = create_block_mask(mask_mod, B, mask.heads, T, T, device=device)
    return partial(heads_first, partial(flex, flex_attention), block_mask=blocks)


def flex(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Above 256 bytes a head, torch's tiles exceed the shared memory of sm_86 and sm_89."""
    wide = q.shape[-1] * q.element_size() > 256
    return kernel(q, k, v, kernel_options=SMALL_FLEX_TILES if wide else None, **options)
