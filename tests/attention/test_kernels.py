import random

import pytest
import torch
from helpers import (
    BASIC,
    RULES,
    assert_computes,
    layout_of,
    mask_of,
    random_rows,
    shell,
    visible_by_loop,
)

from attention import tiles
from attention.check import check
from attention.facts import band
from attention.kernels import plan_dense, plan_sdpa, plan_tiled
from attention.kvcache import assign_slots, last_readers
from attention.mfu import keys_per_query
from attention.plan import Attention
from attention.rule import Mask
from attention.symbolic import throughout
from config import Config
from masks import MASKS
from system.errors import UserError
from system.machine import Machine

CPU = torch.device("cpu")


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize(("size", "window"), [(1, 1), (37, 1), (131, 500), (256, 7), (389, 9)])
def test_kernels_equal_the_mask_written_as_a_loop(name, document_mask, size, window):
    rows = random_rows(random.Random(size), 3, size)
    mask, visible = (
        mask_of(name, window, document_mask),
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
        ("causal", lambda q, k: (k <= q) & (k != q - 9)),
        ("window", lambda q, k, W: (k <= q) & (q - k <= W)),
        ("prefix", lambda q, k, P: (k <= q) | (k < P - 1)),
    ],
)
def test_a_mask_that_is_off_by_one_fails_that_comparison(name, wrong):
    MASKS[name], rows = wrong, random_rows(random.Random(0), 2, 100)
    with pytest.raises(AssertionError):
        attend = plan_tiled(mask_of(name, 5), layout_of(rows), CPU)
        assert_computes(attend, visible_by_loop(name, rows, 5, True))


@pytest.mark.parametrize(("name", "length"), [("causal", 256), ("window", 4096), ("sinks", 4096)])
def test_hidden_tiles_are_skipped(name, length):
    plan = tiles.plan(mask_of(name, 64), layout_of([[(length, 1)] * (4096 // length)]), CPU)
    assert sum(tile.bias.numel() for tile in plan) < 4096 * 256


@pytest.mark.parametrize("document_mask", [True, False])
def test_a_band_is_found_by_evaluating_the_rule(document_mask):
    def width(name, progress=0.5):
        return band(mask_of(name, 7, document_mask, layer=1, block_size=600), progress)

    bands = {"causal": 600, "window": 7, "widening": 14, "growing": 300}
    assert {name: width(name) for name in RULES} == dict.fromkeys(RULES) | bands
    assert (width("growing", 0), width("growing", 1)) == (7, 600)
    MASKS["by_form"] = lambda q, k: (q >= k) & (k > q - 3)
    MASKS["by_trial"] = lambda q, k, h: (q >= k) & ((q - k).abs() + h // 9 < 3)
    MASKS["holed"] = lambda q, k: (k <= q) & ((q != 550) | (k != 20))
    MASKS["walled"] = lambda q, k: (k <= q) & (k >= 0)
    MASKS["switched"] = lambda q, k, progress: (k <= q) & ((progress > 0.7) | (q - k < 3))
    assert throughout(mask_of("switched"), [(9, 0), (9, 6)], 0.5) is False
    assert (width("switched"), width("switched", 1)) == (3, 600)
    found = [width(name) for name in ("by_form", "by_trial", "holed", "walled")]
    assert found == [3, 3, None, 600 if document_mask else None]


def test_a_long_row_under_a_window_costs_no_pass_over_the_square():
    pairs, rule = [], MASKS["window"]

    def counted(q, k, W):
        visible = rule(q, k, W)
        pairs.append(visible.numel() if torch.is_tensor(visible) else 0)
        return visible

    MASKS["window"], T = counted, 32768
    cfg = Config(mask="window", block_size=T, device="cpu")
    attention = Attention(cfg, Machine(cfg))
    attention.plan(layout_of([[(T, 1)]]))
    assert assign_slots(last_readers(attention.masks[0], 1, T, 1.0)).max() == 31
    assert sum(pairs) < 400 * T


def test_mfu_counts_only_real_tokens_and_allowed_pairs():
    rows = [[(40, 1), (20, 1), (4, 1)]]
    real = torch.arange(64)[None] < 60
    expected = visible_by_loop("window", rows, 8, True)[:, 0][real].sum() / 60
    assert keys_per_query(mask_of("window", 8), layout_of(rows), real) == pytest.approx(expected)


def checked(spoil=None, **settings):
    cfg = Config(device="cpu", **settings)
    attention = Attention(cfg, Machine(cfg))
    if spoil:
        attention.kernel = lambda *_: ("tiled", spoil)
    check(attention, cfg, Machine(cfg))
    return str(attention)


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 300])
def test_the_start_up_check_passes_sound_masks(size, document_mask):
    text = checked(mask="sinks,prefix,window", block_size=size, document_mask=document_mask)
    assert text == "sinks on tiled, prefix on tiled, window on tiled"


def test_a_hash_that_wraps_around_is_the_same_in_the_cache():
    MASKS["hashed"] = lambda q, k: (k <= q) & ((k == q) | ((q * 73856093 ^ k * 19349663) % 3 == 0))
    assert checked(mask="hashed") == "hashed on tiled"


def test_the_start_up_check_stops_a_cache_that_forgets_too_soon(monkeypatch):
    monkeypatch.setattr("attention.kvcache.last_readers", lambda m, P, n, _: torch.arange(n) + 3)
    with pytest.raises(UserError, match="cached decoding is off"):
        checked(mask="window", window=8)


@pytest.mark.parametrize("window", [5, 700])
def test_the_start_up_check_stops_a_kernel_that_sees_one_key_too_many(window):
    def wider(mask, layout, device):
        return plan_tiled(mask_of("window", window + 1), layout, device)

    with pytest.raises(UserError, match="disagrees with mask=window.*--attention"):
        checked(wider, mask="window", window=window, block_size=2048)


def test_the_start_up_check_stops_a_leak_that_kernel_and_reference_share(monkeypatch):
    def no_wall(self, layout, row, h, query, key):
        return (key <= query) & (layout.position[row, query] >= 0)

    monkeypatch.setattr(Mask, "sees", no_wall)
    with pytest.raises(UserError, match="altering an earlier document changes the logits"):
        checked(attention="dense")


def test_masks_are_drawn(tmp_path):
    out = shell("masks.py", picture="masks.png").stdout
    window = out.split("\nwindow\n")[1].splitlines()
    assert window[6].replace(" ", "") == "...####" + "." * 17
    assert (tmp_path / "masks.png").stat().st_size > 5000


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("name", ["sinks", "chunked", "half_heads", "window"])
def test_tiles_far_into_a_piece_hold_the_dense_mask(name, document_mask):
    """There a rule's gaps are learned once, and used again for the second piece."""
    mask, layout = (
        mask_of(name, 200, document_mask, block_size=3000),
        layout_of([[(1411, 1), (1589, 1)]]),
    )
    seen = torch.zeros(1, mask.heads, 3000, 3000, dtype=torch.bool)
    for tile in tiles.plan(mask, layout, CPU):
        seen[(*tile.queries, tile.keys[2])] = tile.bias == 0
    assert torch.equal(seen, mask.dense(layout))
