import random

import pytest
import torch
import torch.nn.functional as F
from helpers import BASIC, GPT2, attention_by_formula, logits_of, random_model, random_rows

from config import Config
from model import GPT
from system import ops

ARCHITECTURES = [{}, {"n_kv_head": 1}, GPT2]


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("switches", ARCHITECTURES)
@pytest.mark.parametrize("mask", [*BASIC, "window,prefix"])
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
@pytest.mark.parametrize("mask", BASIC)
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
    for mask in [*BASIC, "window,causal", "causal,window"]:
        torch.manual_seed(1)
        logits = logits_of(random_model(mask=mask, window=4), tokens, [[(20, 9)]])
        outputs.add(round(logits.sum().item(), 2))
    assert len(outputs) == 6


def by_formula(model, tokens, targets):
    """The default model written out on its weights, in float64 and with RoPE as complex numbers."""
    w, D = {name: p.double() for name, p in model.named_parameters()}, model.cfg.head_dim
    rates = 10000.0 ** (-2 * torch.arange(D // 2).double() / D)
    turn = torch.exp(1j * torch.arange(tokens.shape[1])[:, None, None] * rates)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], 1e-6)

    def rope(x):
        z = torch.complex(x[..., : D // 2], x[..., D // 2 :]) * turn
        return torch.cat([z.real, z.imag], -1)

    x = w["token_embedding"][tokens]
    for b in ("blocks.0", "blocks.1"):
        qkv = norm(x, f"{b}.attn_norm") @ w[f"{b}.attn.qkv.weight"].T
        q, k, v = qkv.unflatten(-1, (3, -1, D)).unbind(2)
        q, k = rope(norm(q, f"{b}.attn.q_norm")), rope(norm(k, f"{b}.attn.k_norm"))
        x = x + attention_by_formula(q, k, v).flatten(2) @ w[f"{b}.attn.out.weight"].T
        hidden = norm(x, f"{b}.mlp_norm") @ w[f"{b}.mlp.up.weight"].T
        x = x + hidden.clamp(min=0) ** 2 @ w[f"{b}.mlp.out.weight"].T
    return F.cross_entropy((norm(x, "norm") @ w["head"].T).mT, targets, reduction="none")


@pytest.mark.parametrize("path", ["whole", "in chunks", "padded"])
def test_every_way_to_the_loss_equals_the_formulas(path, monkeypatch):
    vocab_size = 257 if path == "whole" else 5001
    if path == "padded":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    model = random_model(vocab_size, n_embd=128)
    tokens, positions = torch.randint(vocab_size, (4, 200)), torch.arange(200)[None]
    targets = tokens.roll(1).masked_fill(torch.rand(4, 200) < 0.4, ops.IGNORE)
    total, each = model(tokens, positions, [attention_by_formula] * 2, targets)
    expected = by_formula(model, tokens, targets)
    torch.testing.assert_close(each, expected.float(), atol=1e-4, rtol=1e-4)
    grads = (gradients(model, x / 500) for x in (total, expected.sum()))
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-3)


def test_bfloat16_keeps_logits_that_lie_far_from_zero():
    x, head = 1 + torch.randn(50, 32) / 4, torch.randn(300, 32) / 4 - 4
    with torch.autocast("cpu", torch.bfloat16):
        logits = ops.unembed(x, head)
    torch.testing.assert_close(logits, x @ head.T, atol=0.05, rtol=0)


@pytest.mark.parametrize("vocab_size", [257, 5001])
def test_a_micro_batch_without_targets_adds_zero(vocab_size):
    model, tokens = random_model(vocab_size), torch.randint(257, (1, 8))
    nothing = torch.full_like(tokens, ops.IGNORE)
    total, _ = model(tokens, torch.arange(8)[None], [attention_by_formula] * 2, nothing)
    assert total == 0 and not any(grad.any() for grad in gradients(model, total))


@pytest.mark.parametrize(
    "shape",
    [{}, {"n_embd": 256, "n_head": 4, "n_kv_head": 2}, {"n_head": 1}, {"tie_embeddings": True}],
)
def test_a_new_model_already_looks_at_what_followed_the_same_tokens_before(shape):
    def share_on_the_next_token(init):
        model, weights = GPT(Config(init=init, **shape), 257), []
        model.initialise()

        def attend(q, k, v):
            scores = q[0, :, 0] @ k[0, :, 0].T / q.shape[-1] ** 0.5
            weights.append(scores.masked_fill(~causal, -torch.inf).softmax(-1))
            return attention_by_formula(q, k, v, causal)

        model.states(torch.randperm(256)[:32].repeat(2)[None], torch.arange(64)[None], [attend] * 3)
        return weights[-1].diagonal(-31)[3:-1].mean()

    causal = torch.ones(64, 64, dtype=torch.bool).tril()
    assert share_on_the_next_token("induction") > 0.5 > 0.05 > share_on_the_next_token("textbook")


@pytest.mark.parametrize("n_head", [1, 2, 3, 12])
@pytest.mark.parametrize("head_dim", [2, 8, 10, 64])
def test_any_shape_gets_a_finite_start(n_head, head_dim):
    model = GPT(Config(n_head=n_head, n_embd=n_head * head_dim), 257)
    model.initialise()
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.skipif(not ops.ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 512), (512, 128)])
def test_onednns_product_has_torchs_gradients(inputs, outputs, monkeypatch):
    monkeypatch.setattr(ops, "AVX512", True)
    shapes = (2, 100, inputs), (outputs, inputs), (outputs,)
    given, weight = (
        [torch.randn(s, requires_grad=True) for s in shapes],
        torch.randn(2, 100, outputs),
    )
    ours, theirs = ops.linear(*given), F.linear(*given)
    results = ((y, *torch.autograd.grad(y, given, weight)) for y in (ours, theirs))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_one_tokens_product_is_the_same_on_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(1, 1, 12), torch.randn(12, 7).T, torch.randn(7)
    torch.testing.assert_close(ops.linear(x, weight, bias), x @ weight.T + bias)


def test_norm_eps_reaches_the_embeddings_norm():
    model = random_model(embedding_norm=True, norm_eps=0.5)
    expected = F.rms_norm(model.token_embedding[:9], [32], eps=0.5)
    torch.testing.assert_close(model.embed(torch.arange(9)), expected)
