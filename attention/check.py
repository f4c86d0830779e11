"""The start-up check: each kernel, and the KV cache, computes its mask and shows nothing else."""

from dataclasses import replace

import torch
from torch import Tensor

from attention.kernels import plan_dense
from attention.kvcache import Decoder
from attention.plan import Attention
from config import Config
from data.layout import Layout
from model import GPT
from system.errors import UserError
from system.machine import Machine

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
VOCABULARY = 64


def check(attention: Attention, cfg: Config, machine: Machine) -> None:
    # A row long enough to cross several tiles and, within reason, the window's edge.
    reach = max(mask.fixed.get("W", 0) for mask in attention.masks)
    size = min(cfg.block_size, max(384, min(reach, 1024) * 5 // 4))
    lengths = torch.tensor([size, size // 2, min(1, size // 4), size // 5, 0])
    lengths[-1] = 2 * size - lengths.sum()
    lengths = lengths[lengths > 0]
    has_prefix = any(mask.asks("P") for mask in attention.masks)
    layout = Layout.of(lengths, 1 + lengths // 3 if has_prefix else torch.ones_like(lengths), size)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layout = layout.holding(torch.randint(VOCABULARY - 1, layout.position.shape))
        model = narrow_model(attention, cfg).to(machine.device)
        for progress in attention.stages:
            check_kernels(attention, layout.at(progress), model.cfg, machine)
            check_logits(attention, layout.at(progress), model, machine)


@torch.no_grad()
def narrow_model(attention: Attention, cfg: Config) -> GPT:
    """With random weights, since a new model ignores its attention, and a layer for each mask."""
    heads, grouped = max(2, *(m.heads for m in attention.masks)), int(cfg.kv_heads < cfg.n_head)
    cfg = replace(cfg, n_head=heads, n_embd=heads * cfg.head_dim, n_kv_head=grouped, mlp_width=0)
    model = GPT(
        replace(cfg, n_layer=max(2, len(set(attention.masks))), mask="causal", window=1), VOCABULARY
    )
    for weight in model.parameters():
        if weight.ndim:
            weight.normal_(mean=float(weight.ndim == 1), std=weight.shape[-1] ** -0.5)
    return model.eval()


def check_kernels(attention: Attention, layout: Layout, cfg: Config, machine: Machine) -> None:
    q, k, v, weight = (
        torch.randn(*layout.position.shape, heads, cfg.head_dim).to(machine.device, machine.dtype)
        for heads in (cfg.n_head, cfg.kv_heads, cfg.kv_heads, cfg.n_head)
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
                kernel, _ = attention.kernel(mask, float(layout.progress))
                raise UserError(
                    f"the {kernel} kernel disagrees with mask={mask.name}: its {what} is off by "
                    f"{error.max():.2g} at row {row}, token {token} of the test batch; mend "
                    "attention/, or choose another kernel with --attention"
                )


@torch.no_grad()
def check_logits(attention: Attention, layout: Layout, model: GPT, machine: Machine) -> None:
    """Alters tokens that a position must not see, and then decodes the first row's end."""
    masks = (list(dict.fromkeys(attention.masks)) * 2)[: model.cfg.n_layer]
    positions, tokens = layout.position.to(machine.device), layout.token.long()

    def logits(tokens: Tensor) -> Tensor:
        plans = dict(zip(attention.masks, attention.plan(layout.holding(tokens))))
        with machine.autocast():
            states = model.states(tokens.to(machine.device), positions, [plans[m] for m in masks])
        return model.logits(states).cpu()

    before, piece = logits(tokens), (layout.position == 0).cumsum(1)
    trials = [("a later document", piece > 1, piece == 1)]
    if model.cfg.document_mask:
        trials.append(("an earlier document", piece == 1, piece > 1))
    for cut in (layout.prefix, (layout.prefix + layout.length) // 2):
        watched = (layout.position < cut) & (model.cfg.document_mask | (piece == 1))
        trials.append(("a later token", layout.position >= cut, watched))
    # Tiles follow the tokens where a rule reads them, and rounding follows the tiles.
    slack = TOLERANCE[machine.dtype] if any(mask.reads_tokens for mask in masks) else 1e-4
    for what, altered, watched in trials:
        moved = watched & ~torch.isclose(logits(tokens + altered), before, atol=slack).all(-1)
        if moved.any():
            row, token = moved.nonzero()[0].tolist()
            raise UserError(
                f"the model leaks ({attention}): altering {what} changes the logits at row {row}, "
                f"token {token} of the test batch; mend model.py or attention/"
            )

    text, P, progress = (
        tokens[:1].to(machine.device),
        int(layout.prefix[0, 0]),
        float(layout.progress),
    )
    size = text.shape[1]
    decoder = Decoder(model, masks, text[:, : max(P, size - 3)], P, size, progress)
    for t in range(decoder.length, size):
        decoder.feed(text[:, t : t + 1])
    if (off := (decoder.logits[0].cpu() - before[0, -1]).abs().max()) > 10 * TOLERANCE[
        machine.dtype
    ]:
        raise UserError(
            f"cached decoding is off by {off:.2g} from the full pass ({attention}), so samples "
            "would be wrong; in model.py only `attend` may pass information between positions"
        )
