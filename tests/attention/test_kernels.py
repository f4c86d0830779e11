import random

import pytest
import torch
from helpers import RULES, assert_computes, layout_of, random_rows, shell, visible_by_loop

from attention import tiles
from attention.check import check
from attention.facts import band, keys_per_query
from attention.kernels import Attention, plan_dense, plan_sdpa, plan_tiled
from attention.rule import Mask
from config import Config
from masks import MASKS
from system.errors import UserError
from system.machine import Machine

CPU = torch.device("cpu")


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("size", "window"), [(1, 1), (37, 1), (131, 500), (256, 7), (389, 9)])
def test_kernels_equal_the_mask_written_as_a_loop(name, document_mask, size, window):
    rows = random_rows(random.Random(size), 3, size)
    mask, visible = (
        Mask(name, window, document_mask),
        visible_by_loop(name, rows, window, document_mask),
    )
    assert torch.equal(mask.dense(layout_of(rows)), visible)
    for plan in (plan_dense, plan_tiled):
        assert_computes(plan(mask, layout_of(rows), CPU), visible, kv_heads=1 + size % 2)
    if name == "causal" and not document_mask:
        assert_computes(plan_sdpa(mask, layout_of(rows), CPU), visible)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("causal", lambda q, k: k <= q + 1),
        ("window", lambda q, k, W: (k <= q) & (q - k <= W)),
        ("prefix", lambda q, k, P: (k <= q) | (k <= P)),
    ],
)
def test_a_mask_that_is_off_by_one_fails_that_comparison(name, wrong):
    MASKS[name], rows = wrong, random_rows(random.Random(0), 2, 100)
    with pytest.raises(AssertionError):
        attend = plan_tiled(Mask(name, 5), layout_of(rows), CPU)
        assert_computes(attend, visible_by_loop(name, rows, 5, True))


@pytest.mark.parametrize(("name", "length"), [("causal", 256), ("window", 4096), ("sinks", 4096)])
def test_hidden_tiles_are_skipped(name, length):
    plan = tiles.plan(Mask(name, 64), layout_of([[(length, 1)] * (4096 // length)]), CPU)
    assert sum(tile.bias.numel() for tile in plan) < 4096 * 256


def test_a_band_is_found_by_evaluating_the_rule():
    MASKS["renamed"] = lambda q, k: (q >= k) & (k > q - 3)
    found = {name: band(Mask(name, 7), 600, CPU) for name in [*RULES, "renamed"]}
    assert found == {"causal": 600, "window": 7, "prefix": None, "sinks": None, "renamed": 3}
    MASKS["causal"] = lambda q, k: (k <= q) & ((q != 550) | (k != 20))
    assert band(Mask("causal", 7), 600, CPU) is None
    MASKS["walled"] = lambda q, k: (k <= q) & (k >= 0)
    assert band(Mask("walled", 7, document_mask=False), 600, CPU) is None


def test_mfu_counts_only_real_tokens_and_allowed_pairs():
    rows = [[(40, 1), (20, 1), (4, 1)]]
    real = torch.arange(64)[None] < 60
    expected = visible_by_loop("window", rows, 8, True)[real].sum() / 60
    assert keys_per_query(Mask("window", 8), layout_of(rows), real) == pytest.approx(expected)


def checked(spoil=None, **settings):
    cfg = Config(device="cpu", **settings)
    attention = Attention(cfg, Machine(cfg))
    if spoil:
        attention.kernels = dict.fromkeys(attention.kernels, ("tiled", spoil))
    check(attention, cfg, Machine(cfg))
    return str(attention)


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 300])
def test_the_start_up_check_passes_sound_masks(size, document_mask):
    text = checked(mask="sinks,prefix,window", block_size=size, document_mask=document_mask)
    assert text == "sinks on tiled, prefix on tiled, window on tiled"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda q, k: k <= q + 1, r"query 0 sees a target \(key 1"),
        (lambda q, k, P: (k <= q) | (k <= P), "sees a target"),
        (lambda q, k: (k <= q) | ((q > 5000) & (k == q + 9)), "sees a target"),
        (lambda q, k: k < q, "cannot see itself"),
        (lambda q, k: k <= q and k > 0, "write &"),
        (lambda q, k: torch.where(k <= q, 1, 0), "not truth values"),
    ],
)
def test_the_start_up_check_stops_a_wrong_rule(rule, message):
    MASKS["mine"] = rule
    with pytest.raises(UserError, match=message):
        checked(mask="mine", block_size=8192)


@pytest.mark.parametrize("window", [5, 700])
def test_the_start_up_check_stops_a_kernel_that_sees_one_key_too_many(window):
    def wider(mask, layout, device):
        return plan_tiled(Mask("window", window + 1), layout, device)

    with pytest.raises(UserError, match="disagrees with mask=window.*--attention"):
        checked(wider, mask="window", window=window, block_size=2048)


def test_the_start_up_check_stops_a_leak_that_kernel_and_reference_share(monkeypatch):
    def no_wall(self, layout, row, query, key):
        return (key <= query) & (layout.position[row, query] >= 0)

    monkeypatch.setattr(Mask, "sees", no_wall)
    with pytest.raises(UserError, match="altering an earlier document changes the logits"):
        checked(attention="dense")


def test_masks_are_drawn(tmp_path):
    out = shell("masks.py", picture="masks.png").stdout
    window = out.split("\nwindow\n")[1].splitlines()
    assert window[6].replace(" ", "") == "...####" + "." * 17
    assert (tmp_path / "masks.png").stat().st_size > 5000
