import pytest
import torch
from helpers import assert_same_run, lines, random_model, run, tensors
from torch.amp import GradScaler

import train
from optim import orthogonalise, parameter_groups, rate_factor
from system import engine


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_an_update_follows_torchs_optimisers(kind):
    """The decay is strong, so that it moves the weights as far as the gradient does."""
    settings = {"optimizer": kind, "weight_decay": 3.0, "decay_fraction": 0, "grad_clip": 20.0}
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
        torch.optim.Muon(matrices, cfg.muon_lr, 3.0, cfg.muon_momentum)
        if kind == "muon"
        else torch.optim.AdamW(matrices, **adam | {"weight_decay": 3.0}),
    ]
    optimizer = engine.make_optimizer(parameter_groups(ours, cfg))
    for step in range(4):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = torch.randn_like(a) * 0.05 * (step + 1)
            b.grad = a.grad.clone()
        expected = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 20.0)
        norm = train.update(ours, optimizer, GradScaler("cpu", enabled=False), cfg, step)
        assert norm.item() == pytest.approx(expected.item(), rel=1e-4)
        for oracle in oracles:
            oracle.step()
    for a, b, old in zip(ours.parameters(), theirs.parameters(), start):
        assert (a - b).norm() < 0.03 * (b - old).norm()  # torch's Muon rounds to bfloat16


def test_the_rate_rises_holds_and_falls():
    cfg = random_model(max_iters=10, warmup_iters=1, decay_fraction=0.4).cfg
    assert [rate_factor(cfg, step) for step in range(10)] == [0.5, *[1] * 6, 0.75, 0.5, 0.25]


def tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("rounded", [tf32, lambda x: x.bfloat16().float()], ids=["tf32", "bf16"])
def test_newton_schulz_stays_bounded_when_products_round_their_inputs(rounded, monkeypatch):
    monkeypatch.setattr("optim.bmm", lambda a, b: rounded(a) @ rounded(b))
    low_rank = torch.randn(2, 96, 4) @ torch.randn(2, 4, 384)  # as gradients nearly are
    values = torch.linalg.svdvals(orthogonalise(low_rank + 1e-3 * torch.randn(2, 96, 384)))
    assert values[:, :4].min() > 0.6 and values.max() < 1.25


def test_float16_skips_a_step_that_overflows_for_all_weights_and_halves_the_scale(tiny):
    model = random_model()
    optimizer = engine.make_optimizer(parameter_groups(model, model.cfg))
    scaler, before = GradScaler("cpu"), [p.detach().clone() for p in model.parameters()]
    scaler.scale(sum(p.sum() for p in model.parameters())).backward()
    model.head.grad[0, 0] = torch.inf
    train.update(model, optimizer, scaler, model.cfg, 0)
    assert all(map(torch.equal, before, model.parameters())) and scaler.get_scale() == 2**15


def test_a_float16_run_lowers_a_scale_that_overflows_and_then_learns(tiny, monkeypatch):
    monkeypatch.setattr(train, "GradScaler", lambda *a, **k: GradScaler(*a, 2.0**26, **k))
    log = lines(run(tiny, "run", dtype="float16", max_iters=25))
    skipped = sum(line["grad_norm"] == 0 for line in log)
    assert skipped and tensors("run")["optimizer.scaler.scale#"] == 2 ** (26 - skipped)
    assert tensors("run")["optimizer.head.AdamW.step"] == 25 - skipped and log[-1]["val_loss"] < 3


class Counting(torch.optim.Optimizer):
    """Keeps a Python number in its state, as many published optimisers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["n"] = n = self.state[p].get("n", 0) + 1
            p -= self.param_groups[0]["lr"] * p.grad.sign() / len(range(n))


@pytest.mark.parametrize(
    "kind", [torch.optim.Adagrad, torch.optim.NAdam, torch.optim.SGD, Counting]
)
def test_any_optimiser_drops_in_and_resumes_to_the_bit(tiny, kind, monkeypatch):
    def groups(model, cfg):
        return [{"optimizer": kind, "params": list(model.parameters()), "lr": 0.02}]

    monkeypatch.setattr(train, "parameter_groups", groups)
    constant = tiny | {"decay_fraction": 0.0}
    run(constant, "parts", max_iters=3)
    assert_same_run(run(constant, "parts"), run(constant, "whole"))
    assert lines("whole")[-1]["train_loss"] < lines("whole")[0]["train_loss"] - 0.05
