"""Which kernel runs each layer's mask."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from attention import facts
from attention.kernels import plan_dense, plan_flex, plan_sdpa, plan_tiled, plan_varlen
from attention.rule import Mask
from config import Config
from data.layout import Layout
from model import Attend
from system import card
from system.errors import UserError
from system.machine import Machine

Planner = Callable[[Mask, Layout, torch.device], Attend]


class Attention:
    """The masks of a model's layers, each with its kernel."""

    def __init__(self, cfg: Config, machine: Machine) -> None:
        self.cfg, self.machine, self.masks = cfg, machine, facts.layer_masks(cfg)
        # The values of progress at which start-up looks at the masks.
        self.stages = [0.0, 0.3, 1.0] if any(m.asks("progress") for m in self.masks) else [1.0]
        uses = ((m.name, self.kernel(m, at)[0]) for m in self.masks for at in self.stages)
        self.uses = list(dict.fromkeys(uses))
        kernels = {kernel for _, kernel in self.uses}
        self.traceable, self.flash = "tiled" not in kernels, ""
        if machine.is_cuda and "varlen" in kernels:
            self.flash = f" ({card.use_newest_flash()})"
        if machine.compile or "flex" in kernels:
            torch._dynamo.config.recompile_limit = 64  # each mask has a few shapes and modes

    def kernel(self, mask: Mask, progress: float) -> tuple[str, Planner]:
        """The one that the settings name, or else the first here that can run the mask."""
        cfg, machine, width = self.cfg, self.machine, facts.band(mask, progress)
        flash = machine.has_flash and machine.dtype != torch.float32
        is_causal = width == cfg.block_size and not mask.document_mask
        kernels: dict[str, tuple[Planner, bool, str]] = {
            "sdpa": (
                plan_sdpa,
                is_causal and (flash or cfg.attention == "sdpa"),
                "a plain causal mask and document_mask=false",
            ),
            "varlen": (
                partial(plan_varlen, width=width or 0),
                flash and bool(width) and cfg.head_dim % 8 == 0 and cfg.head_dim <= 256,
                "an Ampere or newer GPU, 16 bits, a causal or window mask and heads of 8 to 256 "
                "in steps of 8",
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

    def plan(self, layout: Layout) -> list[Attend]:
        """An attention function for each layer. Layers with equal masks share theirs."""
        plans = {}
        for mask in dict.fromkeys(self.masks):
            name, planner = self.kernel(mask, float(layout.progress))
            plans[mask] = planner(mask, layout, self.machine.device)
            if name == "tiled" and self.machine.compile:
                plans[mask] = outside_graph()(plans[mask])
        return [plans[mask] for mask in self.masks]

    def __str__(self) -> str:
        return ", ".join(f"{mask} on {kernel}" for mask, kernel in self.uses) + self.flash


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
