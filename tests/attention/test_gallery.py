"""Every mask in masks.py, on every kernel that runs on a CPU, against loops written out."""

import json
import random
from pathlib import Path

import flash_stand_in  # noqa: F401
import pytest
import torch
from helpers import (
    RULES,
    assert_computes,
    edited_copy,
    layout_of,
    lines,
    logits_of,
    random_model,
    random_rows,
    run,
    shell,
    visible_by_loop,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention

from attention.check import check
from attention.facts import band, layer_masks
from attention.kvcache import Decoder
from attention.plan import Attention
from config import Config
from export import export
from masks import MASKS
from store.runs import RunFolder
from system.errors import UserError
from system.machine import Machine

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
seeded = settings(derandomize=True, deadline=None, max_examples=5, database=None)
cases = given(
    seed=st.integers(0, 999),
    window=st.sampled_from([1, 3, 20, 140]),
    document_mask=st.booleans(),
    kv_heads=st.sampled_from([1, 2, 4]),
    progress=st.sampled_from([0.0, 0.25, 1.0]),
)


def text(*shape):
    return torch.randint(4, 16, shape)  # one in twelve is a newline


def test_every_rule_has_its_oracle():
    assert set(MASKS) == {*RULES, "every_prefix"}


@pytest.mark.parametrize("name", RULES)
@seeded
@cases
def test_kernels_equal_the_loop_forward_and_backward(
    name, seed, window, document_mask, kv_heads, progress
):
    size = [300, 7, 140][seed % 3]
    rows, tokens = random_rows(random.Random(seed), 2 - (size == 300), size), text(2, size)
    layout = layout_of(rows).holding(tokens[: len(rows)]).at(progress)
    visible = visible_by_loop(name, rows, window, document_mask, tokens, 4, 1, progress)
    base = {"mask": name, "window": window, "document_mask": document_mask, "block_size": size}
    for kernel in ("dense", "tiled", "flex", "varlen"):
        dtype = "bfloat16" if kernel == "varlen" else "float32"
        cfg = Config(**base, n_head=4, n_embd=64, device="cpu", dtype=dtype, attention=kernel)
        if kernel == "varlen" and not all(band(mask, progress) for mask in layer_masks(cfg)):
            continue
        machine = Machine(cfg)
        machine.has_flash = True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(flex_attention, "_validate_device", lambda *_: None)
            attend = Attention(cfg, machine).plan(layout)[1]
            with torch.compiler.set_stance("force_eager"):
                assert_computes(attend, visible, machine.dtype, kv_heads=kv_heads, H=4)


@pytest.mark.parametrize("name", RULES)
@seeded
@cases
@torch.no_grad()
def test_packed_equals_alone_cached_equals_full_and_nothing_leaks(
    name, seed, window, document_mask, kv_heads, progress
):
    shape = {"n_head": 4, "n_kv_head": kv_heads, "block_size": 280, "document_mask": document_mask}
    model, rng = random_model(mask=name, window=window, **shape), random.Random(seed)
    (row,), tokens = random_rows(rng, 1, 280), text(1, 280)
    packed = logits_of(model, tokens, [row], progress)
    if document_mask:
        texts = tokens.split([length for length, _ in row], dim=1)
        alone = [logits_of(model, t, [[piece]], progress) for t, piece in zip(texts, row)]
        torch.testing.assert_close(packed, torch.cat(alone, 1), atol=1e-4, rtol=1e-4)

    layout, cut = layout_of([row]), rng.randrange(1, 280)
    altered = torch.cat([tokens[:, :cut], text(1, 280 - cut)], 1)
    scored = (layout.position >= layout.prefix - 1) | (name != "prefix")
    same = torch.isclose(logits_of(model, altered, [row], progress), packed, atol=1e-4).all(-1)
    assert same[0, :cut][scored[0, :cut]].all()

    size, tokens = rng.choice([30, 280]), text(2, 280)
    prompt = size - 12
    full = logits_of(model, tokens[:, :size], [[(size, prompt)]] * 2, progress)
    decoder = Decoder(model, layer_masks(model.cfg), tokens[:, :prompt], prompt, size, progress)
    for t in range(prompt, size):
        decoder.feed(tokens[:, t : t + 1])
        torch.testing.assert_close(decoder.logits, full[:, t], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("document_mask", [True, False])
def test_the_start_up_check_passes_the_whole_gallery_in_one_model(document_mask):
    shape = {"n_layer": len(RULES), "n_head": 4, "n_kv_head": 2, "n_embd": 32, "block_size": 300}
    cfg = Config(
        mask=",".join(RULES), window=(5, 9), document_mask=document_mask, device="cpu", **shape
    )
    attention = Attention(cfg, Machine(cfg))
    check(attention, cfg, Machine(cfg))
    assert [mask.fixed.get("W") for mask in attention.masks[:5]] == [None, 9, None, 9, 5]


def test_an_argument_with_a_default_is_a_setting_everywhere(tiny):
    rule = "@mask\ndef gaps(q, k, gap=2):\n    return (k <= q) & ((q - k) % gap == 0)\n\n\n"
    source = edited_copy(("masks.py", "@mask\ndef causal", rule + "@mask\ndef causal"))
    assert "--gap" in shell(source / "train.py", "--help").stdout
    Path("one.yaml").write_text("mask: gaps\ngap: 1\n")
    shell(source / "train.py", "one.yaml", out_dir="one", **tiny)
    shell(source / "train.py", mask="gaps", out_dir="two", **tiny)
    causal = lines(run(tiny, "causal"))[-1]["val_loss"]
    assert lines("one")[-1]["val_loss"] == pytest.approx(causal) != lines("two")[-1]["val_loss"]
    assert (
        "gap is 2 there and 3"
        in shell(source / "train.py", "two/config.yaml", gap=3, ok=False).stderr
    )
    assert "gap" not in json.loads(Path("causal/run.json").read_text())["experiment"]
    shell(source / "train.py", init_from="one", eval_only=True, out_dir="scored")
    assert lines("scored")[0]["val_loss"] == pytest.approx(causal)

    edited_copy(("masks.py", "n_sinks: int = 4", "n_sinks: int = 4, gap: float = 0.5"))
    assert "is finished" in shell(source / "train.py", "one/config.yaml").stderr
    shell(source / "train.py", mask="sinks", gap=0.25, out_dir="typed", **tiny)

    edited_copy(("masks.py", "gap=2", "gap"))
    assert shell(source / "masks.py", ok=False).stderr.startswith("error: `gaps` in masks.py asks")


def test_scoring_sampling_and_export_use_the_progress_of_the_weights(tiny, monkeypatch):
    with monkeypatch.context() as patch:  # keep the weights of step 3, which is half way
        patch.setattr(
            "store.runs.RunFolder.keep_if_best",
            lambda run, model, tally, keep=RunFolder.keep_if_best: (
                tally.step == 3 and keep(run, model, tally)
            ),
        )
        halfway = lines(run(tiny, "run", mask="growing"))[2]["val_loss"]
    best = {"init_from": "run/best.safetensors", "device": "cpu"}
    as_window = best | {"mask": "window", "window": 24}
    for name, how in (("a", best), ("b", as_window)):
        assert lines(run(how, name, eval_only=True))[0]["val_loss"] == pytest.approx(halfway)
    texts = [shell("sample.py", num_samples=8, **how).stdout for how in (best, as_window)]
    assert texts[0] == texts[1]
    export(best["init_from"], Path("hf"))
    assert json.loads(Path("hf/config.json").read_text())["sliding_window"] == 24


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"mask": "window", "window": (4, 8)}, r"windows of \[4, 8\]"),
        ({"mask": "half_heads"}, "is neither"),
        ({"mask": "separators"}, "is neither"),
    ],
)
def test_what_transformers_cannot_run_is_not_exported(tiny, how, reason):
    run(tiny | how, "run", max_iters=1)
    with pytest.raises(UserError, match=reason):
        export("run", Path("hf"))
