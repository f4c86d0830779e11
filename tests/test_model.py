import random

import pytest
import torch
import torch.nn.functional as F
from helpers import RULES, attention_by_formula, logits_of, random_model, random_rows

import gpt2
import ops
from machine import Machine
from optim import Optimizer, rate_factor

ARCHITECTURES = [{}, {"n_kv_head": 1}, gpt2.SWITCHES]


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("switches", ARCHITECTURES)
@pytest.mark.parametrize("mask", [*RULES, "window,prefix"])
def test_packed_equals_one_document_at_a_time(mask, switches):
    model, rows = (
        random_model(mask=mask, window=6, **switches),
        random_rows(random.Random(4), 2, 301),
    )
    tokens, pieces = torch.randint(257, (2, 301)), rows[0] + rows[1]
    packed = logits_of(model, tokens, rows).flatten(0, 1)
    documents = tokens.flatten().split([length for length, _ in pieces])
    alone = torch.cat([logits_of(model, d[None], [[p]])[0] for d, p in zip(documents, pieces)])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    grads = (gradients(model, F.cross_entropy(x, tokens.flatten())) for x in (packed, alone))
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("mask", RULES)
def test_no_scored_position_can_see_its_target(mask, document_mask):
    model = random_model(mask=mask, window=3, n_layer=3, document_mask=document_mask)
    row, tokens = [(9, 4), (1, 1), (13, 13), (8, 2)], torch.randint(256, (1, 31))
    before = logits_of(model, tokens, [row])
    document = [i for i, (length, _) in enumerate(row) for _ in range(length)]
    scored = [mask != "prefix" or q >= P - 1 for length, P in row for q in range(length)]
    for altered in range(31):
        after = logits_of(model, tokens + (torch.arange(31) == altered), [row])
        moved = (after != before).any(-1)[0].nonzero()[:, 0].tolist()
        assert altered in moved
        assert not any(scored[t] and t < altered for t in moved)
        assert not document_mask or {document[t] for t in moved} == {document[altered]}


def test_each_mask_changes_the_output():
    tokens, outputs = torch.randint(257, (1, 20)), set()
    for mask in [*RULES, "window,causal", "causal,window"]:
        torch.manual_seed(1)
        logits = logits_of(random_model(mask=mask, window=4), tokens, [[(20, 9)]])
        outputs.add(round(logits.sum().item(), 2))
    assert len(outputs) == 6


@pytest.mark.parametrize("switches", ARCHITECTURES)
@pytest.mark.parametrize("vocab_size", [257, 5001])
def test_the_cpu_shortcuts_equal_the_formulas(switches, vocab_size, monkeypatch):
    model = random_model(vocab_size, n_embd=128, **switches)
    tokens, positions = torch.randint(vocab_size, (4, 300)), torch.arange(300)[None]
    targets = tokens.roll(1).masked_fill(torch.rand(4, 300) < 0.4, ops.IGNORE)

    def results():
        total, each = model.loss(tokens, positions, [attention_by_formula] * 2, targets)
        return total / 700, each, gradients(model, total / 700)

    fast = results()
    monkeypatch.setattr(ops, "shortcut", lambda _: False)
    torch.testing.assert_close(fast, results(), atol=2e-5, rtol=1e-3)


def test_bfloat16_keeps_the_loss_of_logits_that_lie_far_from_zero():
    x, head = 1 + torch.randn(1, 50, 32) / 4, torch.randn(300, 32) / 4 - 4
    targets = torch.randint(300, (1, 50))
    with torch.autocast("cpu", torch.bfloat16):
        each = ops.cross_entropy(x, head, targets)[1]
    expected = F.cross_entropy((x @ head.T)[0], targets[0], reduction="none")
    torch.testing.assert_close(each[0], expected, atol=0.05, rtol=0)


def test_a_micro_batch_without_targets_adds_zero():
    model, tokens = random_model(), torch.randint(257, (1, 8))
    nothing = torch.full_like(tokens, ops.IGNORE)
    total, _ = model.loss(tokens, torch.arange(8)[None], [attention_by_formula] * 2, nothing)
    assert total == 0 and not any(grad.any() for grad in gradients(model, total))


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_the_optimiser_follows_torchs(kind):
    settings = {"optimizer": kind, "weight_decay": 0.1, "decay_fraction": 0, "grad_clip": 20.0}
    ours, theirs = random_model(**settings), random_model()
    theirs.load_state_dict(ours.state_dict())
    cfg, start = ours.cfg, [p.detach().clone() for p in ours.parameters()]
    matrices = [p for p in theirs.blocks.parameters() if p.ndim == 2]
    rest = [theirs.head, *(p for p in theirs.parameters() if p.ndim == 1)]
    adam = {"lr": cfg.learning_rate, "betas": (cfg.beta1, cfg.beta2), "weight_decay": 0}
    embedding = adam | ({"lr": cfg.embedding_lr} if kind == "muon" else {})
    oracles = [
        torch.optim.AdamW(rest, **adam),
        torch.optim.AdamW([theirs.token_embedding], **embedding),
        torch.optim.Muon(matrices, cfg.muon_lr, 0.1, cfg.muon_momentum)
        if kind == "muon"
        else torch.optim.AdamW(matrices, **adam | {"weight_decay": 0.1}),
    ]
    optimizer = Optimizer(ours, cfg, Machine(cfg))
    for step in range(4):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            b.grad = a.grad.normal_(std=0.05 * (step + 1)).clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 20.0)
        assert optimizer.step(step).item() == pytest.approx(norm.item(), rel=1e-4)
        for oracle in oracles:
            oracle.step()
    for a, b, old in zip(ours.parameters(), theirs.parameters(), start):
        assert (a - b).norm() < 0.04 * (b - old).norm()  # torch's Muon rounds to bfloat16


def test_the_rate_rises_holds_and_falls():
    cfg = random_model(max_iters=10, warmup_iters=1, decay_fraction=0.4).cfg
    assert [rate_factor(cfg, step) for step in range(10)] == [0.5, *[1] * 6, 0.75, 0.5, 0.25]
