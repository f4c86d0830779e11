"""No rule that shows a target gets to take a step."""

import random
from pathlib import Path

import pytest
import torch
from helpers import layout_of, mask_of, run
from hypothesis import given, settings
from hypothesis import strategies as st

from attention.facts import layer_masks
from attention.symbolic import throughout
from config import Config
from masks import MASKS
from system.errors import UserError


def single_leak(seed):
    rng = random.Random(seed)
    Q, at = rng.randrange(511), rng.randrange(1, 512)
    K = rng.randrange(max(Q + 1, at), 512)
    return lambda q, k, P: (k <= q) | (k < P) | ((q == Q) & (at == P) & (k == K))


def in_place(q, k):
    visible = k <= q
    visible.logical_or_((q == 500) & (k == 501))
    return visible


LEAKS = [
    lambda q, k: k <= q + 1,
    lambda q, k, P: (k <= q) | (k <= P),
    lambda q, k, P: (k <= q) | (k < P) | ((P % 4 == 0) & (k == q + 1)),
    lambda q, k, P: (k <= q) | (k < (P + 256) // 512 * 512),
    lambda q, k: (k <= q) | ((q % 256 == 255) & (k == q + 1)),
    lambda q, k, h, layer: (k <= q) | ((h == 1) & (q == 77) & (k == 300) & (layer == 1)),
    lambda q, k, progress: k <= q + (progress > 0.99),
    *map(single_leak, range(5)),
]


@pytest.mark.parametrize("rule", LEAKS)
def test_a_leaking_rule_is_blamed_and_takes_no_step_on_any_kernel(tiny, rule):
    MASKS["mine"] = rule
    with pytest.raises(UserError, match="mask=mine, query .* sees a target") as caught:
        run(tiny, "run", mask="mine", block_size=512, attention="dense")
    assert "--attention" not in str(caught.value) and not Path("run").exists()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda q, k: (k <= q) | ((q == 5000) & (k == q + 900)), r"query 5000 .*\(key 5900"),
        (single_leak(0), r"may show a target.*\(\(k <= q\) \| \(k < P\)\) &"),
        (lambda q, k, k_token: (k <= q) | (k_token == 99999), "may show a target"),
        (lambda q, k: (k <= q) & (torch.rand((q - k).shape) < 1 - 1e-9), "not deterministic"),
        (lambda q, k: k <= q - int(random.random() < 1e-9), "not deterministic"),
        (lambda q, k, k_token: (k <= q) & (k_token.roll(-1) > 9), "not deterministic"),
        (lambda q, k: k < q, "cannot see itself"),
        (lambda q, k: k <= q and k > 0, "write &"),
        (lambda q, k: torch.where(k <= q, 1, 0), "not truth values"),
        (lambda q, k, head: k <= q, "asks for head.*give it a default"),
        (lambda q, k, **more: k <= q, r"asks for \*\*more"),
        (lambda q, k, stride=4: k <= q, "stride a default, but that is a setting"),
        (lambda q, k, W=4: k <= q, "W a default, but that is a setting"),
        (lambda q, k, seed: k <= q, "asks for seed"),
        (in_place, r"query 500 sees a target \(key 501"),
    ],
)
def test_a_rule_that_cannot_be_trusted_on_long_rows_is_refused(rule, message):
    MASKS["mine"] = rule
    with pytest.raises(UserError, match=message):
        layer_masks(Config(mask="mine", block_size=8192))


@pytest.mark.parametrize(
    ("rule", "size"),
    [
        (lambda q, k, P: torch.where(q < P, k < P, k <= q), 2**17),
        (lambda q, k, P: k < torch.maximum(q + 1, P), 256),
        (lambda q, k: (q - k).clamp(max=0) == 0, 2048),
        (lambda q, k, W, progress: (q - k >= 0) & (q - k <= int(W * progress)), 2**17),
        (
            lambda q, k, k_token: (
                (k <= q)
                & ((k == q) | torch.isin(k_token, torch.tensor([9, 10], device=k_token.device)))
            ),
            2**17,
        ),
    ],
)
def test_sound_rules_pass_in_any_spelling(rule, size):
    MASKS["mine"] = rule
    assert len(layer_masks(Config(mask="mine", block_size=size))) == 3


def test_a_rule_that_turns_bad_after_the_proof_still_shows_no_target():
    ahead = [0]
    MASKS["mine"] = lambda q, k: k <= q + ahead[0]
    (mask, *_), ahead[0] = layer_masks(Config(mask="mine")), 1
    assert not mask.dense(layout_of([[(20, 1)]])).triu(1).any()


numbers = st.recursive(
    st.sampled_from(["q", "k", "P", "q - k", "(q + 0 * k + 3)"]),
    lambda x: st.builds(
        str.format,
        st.sampled_from(
            ["({} + {})", "({} - {})", "(2 * {})", "(5 - {})", "({} // 2)", "({} * {})", "({} | 1)"]
        ),
        x,
        x,
    ),
    max_leaves=3,
)
conditions = st.recursive(
    st.builds(
        "({} {} {})".format, numbers, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), numbers
    ),
    lambda x: st.builds(
        str.format,
        st.sampled_from(["({} & {})", "({} | {})", "(~{})", "torch.where({}, {}, {})"]),
        x,
        x,
        x,
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(conditions)
def test_what_is_concluded_from_a_rules_form_holds_at_every_point(text):
    MASKS["mine"] = rule = eval(f"lambda q, k, P: {text}")
    q, k, P = torch.tensor(
        [(q, k, P) for k in range(7) for q in range(k) for P in range(1, k + 1)]
    ).T
    said = throughout(
        mask_of("mine"), [(0, 1, 1), (0, 6, 1), (5, 6, 1), (0, 6, 6), (5, 6, 6)], None
    )
    assert said is None or (rule(q, k, P) == said).all()
