"""Attention alone, forward plus backward."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F

from attention.kernels import heads_first, plan_sdpa, plan_tiled
from attention.plan import Attention
from attention.rule import Mask
from bench.common import MASKS, layouts, race
from config import Config
from data.layout import Layout
from masks import MASKS as RULES
from model import Attend
from system.errors import UserError
from system.machine import Machine

CPU = torch.device("cpu")


def plan_dense_sdpa(mask: Mask, layout: Layout, device: torch.device) -> Attend:
    """The usual way to train under a mask: hand SDPA all of it."""
    visible = mask.dense(Layout(*(column.to(device) for column in layout)))
    return partial(heads_first, F.scaled_dot_product_attention, attn_mask=visible)


def mask_of(name: str, size: int, heads: int = 6) -> Mask:
    return Mask(
        Config(mask=name, window=128, block_size=size, n_head=heads, n_embd=64 * heads), layer=1
    )


def passes(qkv: list[torch.Tensor], attends: Callable[[], list[Attend]]) -> None:
    for attend in attends():
        torch.autograd.grad(attend(*qkv), qkv, qkv[0].detach())


def on_cpu(folder: Path, toy: bool) -> None:
    print("6 heads of 64, window 128; ms per row. `bound` is all pairs over the visible ones.")
    sizes = [(300, 64)] if toy else [(1024, 256), (4096, 512), (8192, 512)]
    for size, mean in sizes:
        rows = layouts(size, mean, count=2 if toy else 131072 // size)
        qkv = [torch.randn(1, size, 6, 64, requires_grad=True) for _ in "qkv"]
        masks = {name: mask_of(name, size) for name in MASKS}
        few = rows[: max(1, len(rows) // 16)]  # the baselines' time does not depend on the layout
        plans = {name: [plan_tiled(masks[name], row, CPU) for row in rows] for name in MASKS}
        plans["dense"] = [plan_dense_sdpa(masks["causal"], row, CPU) for row in few]
        plans["is_causal"] = [plan_sdpa(masks["causal"], row, CPU) for row in few]
        jobs = {name: partial(passes, qkv, planned.copy) for name, planned in plans.items()}
        for name, mask in masks.items():
            jobs[f"plan {name}"] = lambda m=mask, rows=rows: [plan_tiled(m, r, CPU) for r in rows]
        ms = {name: 1e3 * s / len(plans.get(name, rows)) for name, s in race(jobs, 2).items()}
        print(
            f"row {size}, documents of mean {mean}: "
            f"dense mask {ms['dense']:.0f}, is_causal {ms['is_causal']:.0f}"
        )
        for name, mask in masks.items():
            bound = size**2 * len(rows) / sum(int(mask.dense(row).count_nonzero()) for row in rows)
            print(
                f"  {name:7}{ms[name]:6.1f} + {ms[f'plan {name}']:4.1f} planning: "
                f"{ms['dense'] / ms[name]:4.1f}x dense (bound {bound:.1f}x), "
                f"{ms['is_causal'] / ms[name]:4.1f}x is_causal"
            )


def gallery(folder: Path, toy: bool) -> None:
    print("6 heads of 64, window 128, layer 1, progress 0.5, a separator in 40 tokens; ms per row.")
    size, mean = (300, 64) if toy else (8192, 512)
    rows = layouts(size, mean, count=2 if toy else 8)
    rows = [row.holding(torch.randint(40, (1, size))).at(0.5) for row in rows]
    masks = {name: mask_of(name, size) for name, rule in RULES.items() if name == rule.__name__}
    qkv = [torch.randn(1, size, 6, 64, requires_grad=True) for _ in "qkv"]

    def planned(mask: Mask) -> list[Attend]:
        return [plan_tiled(mask, row, CPU) for row in rows]

    jobs = {"dense": partial(passes, qkv, [plan_dense_sdpa(masks["causal"], rows[0], CPU)].copy)}
    for name, mask in masks.items():
        jobs |= {
            name: partial(passes, qkv, planned(mask).copy),
            f"plan {name}": partial(planned, mask),
        }
    ms = {
        name: 1e3 * s / (1 if name == "dense" else len(rows)) for name, s in race(jobs, 2).items()
    }
    print(f"row {size}, documents of mean {mean}: dense mask {ms['dense']:.0f}")
    for name in masks:
        print(
            f"  {name:11}{ms[name]:6.1f} + {ms[f'plan {name}']:4.1f} planning: "
            f"{ms['dense'] / ms[name]:4.1f}x dense, {ms['causal'] / ms[name]:.2f}x causal"
        )
    # Threads share the backward pass by head, and two threads cannot halve three heads.
    qkv = [torch.randn(1, size, 8, 64, requires_grad=True) for _ in "qkv"]
    plans = {name: planned(mask_of(name, size, heads=8)) for name in ("causal", "half_heads")}
    s = race({name: partial(passes, qkv, plan.copy) for name, plan in plans.items()}, 2)
    print(f"  half_heads with 8 heads: {s['causal'] / s['half_heads']:.2f}x causal")


def on_gpu(folder: Path, toy: bool) -> None:
    print("6 heads of 128, window 256, 65,536 tokens; ms, planning included.")
    print("`flex` is FlexAttention with a compiled create_block_mask, and so also the baseline.")
    for size, name in product([64] if toy else [1024, 8192, 65536], MASKS):
        rows, jobs = 1 if toy else 65536 // size, {}
        (layout,) = layouts(size, 16 if toy else 690, count=1, rows=rows)
        for kernel in ("auto", "varlen", "flex", *(["tiled"] if size <= 1024 else [])):
            cfg = Config(
                mask=name, window=256, block_size=size, n_head=6, n_embd=768, attention=kernel
            )
            machine = Machine(cfg)
            try:
                attention = Attention(cfg, machine)
            except UserError:
                continue
            like = {"device": machine.device, "dtype": machine.dtype, "requires_grad": True}
            qkv = [torch.randn(rows, size, 6, 128, **like) for _ in "qkv"]
            label = f"auto ({attention})" if kernel == "auto" else kernel
            jobs[label] = partial(passes, qkv, lambda a=attention, x=layout: a.plan(x)[:1])
        print(f"row {size}:", ", ".join(f"{k} {1e3 * s:.2f}" for k, s in race(jobs, 5).items()))
