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

from attention import facts, tiles
from attention.rule import Mask
from config import Config
from data.layout import Layout
from model import Attend
from system import card
from system.errors import UserError
from system.machine import Machine, send

SMALL_FLEX_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1, "fwd_num_warps": 4}
SMALL_FLEX_TILES |= {f"bwd_BLOCK_{tile}": 16 for tile in ("M1", "N1", "M2", "N2")}
SMALL_FLEX_TILES |= {"bwd_num_stages": 1, "bwd_num_warps": 4}


def heads_first(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return kernel(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options).transpose(1, 2)


def repeat_heads(x: Tensor, n_head: int) -> Tensor:
    return x if x.shape[2] == n_head else x.repeat_interleave(n_head // x.shape[2], dim=2)


def reference(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention written out. Every other kernel is checked against this."""
    k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    weights = (scores + torch.where(visible, 0.0, -torch.inf)[:, None]).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(v.dtype), v)


def plan_dense(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    return partial(reference, visible=mask.dense(layout).to(device))


def plan_sdpa(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    return partial(heads_first, F.scaled_dot_product_attention, is_causal=True)


def plan_tiled(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    return partial(heads_first, tiles.attend, tiles=tiles.plan(mask, layout, device))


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
    torch._dynamo.config.recompile_limit = 64  # each mask has a few shapes and modes
    return compile(create_block_mask), compile(flex_attention)


def plan_flex(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    create_block_mask, flex_attention = flex_functions(compiled=device.type == "cuda")
    on_device = Layout(*(send(column, device) for column in layout))

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.sees(on_device, row, query, key)

    B, T = layout.position.shape
    blocks = create_block_mask(mask_mod, B, None, T, T, device=device)
    return partial(heads_first, partial(flex, flex_attention), block_mask=blocks)


def flex(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Above 256 bytes a head, torch's tiles exceed the shared memory of sm_86 and sm_89."""
    wide = q.shape[-1] * q.element_size() > 256
    return kernel(q, k, v, kernel_options=SMALL_FLEX_TILES if wide else None, **options)


@cache
def outside_graph() -> Callable[[Attend], Attend]:
    """Tiles differ from batch to batch, so a compiled model must not even guard on them."""

    class Opaque:  # made on first use, since the decorator imports the compiler
        def __init__(self, attend: Attend) -> None:
            self.attend = attend

        @torch.compiler.disable
        def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.attend(q, k, v)

    return Opaque


def choose(mask: Mask, cfg: Config, machine: Machine) -> tuple[str, Callable[..., Attend]]:
    """The kernel that the settings name, or else the first here that can run the mask."""
    flash = machine.has_flash and machine.dtype != torch.float32
    width = None
    if flash or cfg.attention == "sdpa":
        width = facts.band(mask, cfg.block_size, machine.device)
    kernels: dict[str, tuple[Callable[..., Attend], bool, str]] = {
        "sdpa": (
            plan_sdpa,
            width == cfg.block_size and not mask.document_mask,
            "a plain causal mask and document_mask=false",
        ),
        "varlen": (
            partial(plan_varlen, width=width or 0),
            flash and bool(width) and cfg.head_dim % 8 == 0 and cfg.head_dim <= 256,
            "an Ampere or newer GPU, 16 bits, a causal or window mask and heads of 8, 16, ... 256",
        ),
        "flex": (
            plan_flex,
            machine.has_flash and 16 <= cfg.head_dim <= 256,
            "an Ampere or newer GPU and heads of 16 to 256",
        ),
        "tiled": (plan_tiled, True, ""),
        "dense": (plan_dense, True, ""),
    }
    name: str = cfg.attention
    if name == "auto":
        name = next(name for name, (_, usable, _) in kernels.items() if usable)
    planner, usable, needs = kernels[name]
    if not usable:
        raise UserError(f"attention={name} needs {needs}; use --attention=auto")
    return name, planner


class Attention:
    """The masks of a model's layers, each with its kernel."""

    def __init__(self, cfg: Config, machine: Machine) -> None:
        self.device = machine.device
        self.masks = facts.layer_masks(cfg)
        self.has_prefix = any(mask.has_prefix for mask in self.masks)
        self.kernels = {mask: choose(mask, cfg, machine) for mask in dict.fromkeys(self.masks)}
        self.flash = ""
        if machine.is_cuda and any(name == "varlen" for name, _ in self.kernels.values()):
            self.flash = f" ({card.use_newest_flash()})"
        self.traceable = not machine.compile or all(n != "tiled" for n, _ in self.kernels.values())

    def plan(self, layout: Layout) -> list[Attend]:
        """An attention function for each layer."""
        plans = {mask: plan(mask, layout, self.device) for mask, (_, plan) in self.kernels.items()}
        if not self.traceable:
            plans = {mask: outside_graph()(attend) for mask, attend in plans.items()}
        return [plans[mask] for mask in self.masks]

    def __str__(self) -> str:
        uses = (f"{mask.name} on {name}" for mask, (name, _) in self.kernels.items())
        return ", ".join(uses) + self.flash
