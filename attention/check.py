"""The start-up check: no mask lets a target be seen, and each kernel computes its mask."""

from dataclasses import replace

import torch

from attention.kernels import Attention, plan_dense
from config import Config
from data.layout import Layout
from model import GPT
from system.errors import UserError
from system.machine import Machine

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def check(attention: Attention, cfg: Config, machine: Machine) -> None:
    # A row long enough to cross several tiles and, within reason, the window's edge.
    reach = max(mask.window * mask.has_window for mask in attention.masks)
    size = min(cfg.block_size, max(384, min(reach, 1024) * 5 // 4))
    lengths = torch.tensor([size, size // 2, min(1, size // 4), size // 5, 0])
    lengths[-1] = 2 * size - lengths.sum()
    lengths = lengths[lengths > 0]
    layout = Layout.of(lengths, 1 + lengths // 3 * attention.has_prefix, size)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        check_kernels(attention, layout, cfg, machine)
        check_logits(attention, layout, cfg, machine)


def check_kernels(attention: Attention, layout: Layout, cfg: Config, machine: Machine) -> None:
    heads = 2, 1 if cfg.kv_heads < cfg.n_head else 2
    q, k, v, weight = (
        torch.randn(*layout.position.shape, heads[i], cfg.head_dim).to(
            machine.device, machine.dtype
        )
        for i in (0, 1, 1, 0)
    )
    for mask, attend in dict(zip(attention.masks, attention.plan(layout))).items():
        ours = [x.clone().requires_grad_() for x in (q, k, v)]
        exact = [x.float().clone().requires_grad_() for x in (q, k, v)]
        y, expected = attend(*ours), plan_dense(mask, layout, machine.device)(*exact)
        got = y, *torch.autograd.grad((y * weight).sum(), ours)
        want = expected, *torch.autograd.grad((expected * weight).sum(), exact)
        for what, a, b in zip(("output", "dq", "dk", "dv"), got, want):
            error = ((a - b).abs() / (1 + b.abs())).detach().nan_to_num(torch.inf).amax((2, 3))
            if error.max() > TOLERANCE[machine.dtype]:
                row, token = (error == error.max()).nonzero()[0].tolist()
                raise UserError(
                    f"the {attention.kernels[mask][0]} kernel disagrees with mask={mask.name}: its "
                    f"{what} is off by {error.max():.2g} at row {row}, token {token} of the test "
                    "batch; choose another with --attention=tiled or --attention=dense"
                )


@torch.no_grad()
def check_logits(attention: Attention, layout: Layout, cfg: Config, machine: Machine) -> None:
    """Alters tokens that a position must not see, in a narrow model with random weights."""
    size = layout.position.shape[1]
    narrow = replace(cfg, n_embd=2 * cfg.head_dim, n_head=2, n_kv_head=0, block_size=size)
    model = GPT(replace(narrow, n_layer=max(2, len(cfg.pattern))), vocab_size=64).eval()
    for weight in model.parameters():
        weight.normal_(mean=float(weight.ndim == 1), std=weight.shape[-1] ** -0.5)
    model.to(machine.device)
    attends, positions = attention.plan(layout), layout.position.to(machine.device)

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        with machine.autocast():
            return model.logits(model.states(tokens.to(machine.device), positions, attends)).cpu()

    tokens = torch.randint(63, layout.position.shape)
    before = logits(tokens)
    piece = (layout.position == 0).cumsum(1)
    trials = [("a later document", piece > 1, piece == 1)]
    if cfg.document_mask:
        trials.append(("an earlier document", piece == 1, piece > 1))
    for cut in (layout.prefix, (layout.prefix + layout.length) // 2):
        watched = (layout.position < cut) & (cfg.document_mask | (piece == 1))
        trials.append(("a later token", layout.position >= cut, watched))
    for what, altered, watched in trials:
        moved = watched & ~torch.isclose(logits(tokens + altered), before, atol=1e-4).all(-1)
        if moved.any():
            row, token = moved.nonzero()[0].tolist()
            raise UserError(
                f"attention leaks ({attention}): altering {what} changes the logits at row {row}, "
                f"token {token} of the test batch; mend masks.py, or try --attention=dense"
            )
