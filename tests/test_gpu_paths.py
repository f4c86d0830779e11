"""The GPU code: on a CPU as far as that can go, and on a card where there is one."""

import importlib
import random

import pytest
import torch
from helpers import (
    RULES,
    assert_computes,
    layout_of,
    lines,
    logits_of,
    random_model,
    random_rows,
    run,
    shell,
    visible_by_loop,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from analysis import layer_masks
from attention import Attention, plan_flex
from check import check
from config import Config
from errors import UserError
from kvcache import Decoder
from machine import Machine
from masks import Mask

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def gpu_kernels_on_cpu(monkeypatch):
    importlib.import_module("flash_stand_in")
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    torch._dynamo.reset()


def on_ampere(device="cpu", **settings):
    cfg = Config(**{"device": device, "dtype": "bfloat16", "n_head": 2, "n_embd": 32} | settings)
    machine = Machine(cfg)
    machine.has_flash = True
    return Attention(cfg, machine), cfg, machine


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({"document_mask": False}, "causal on sdpa"),
        ({"mask": "window", "document_mask": False}, "window on varlen"),
        ({"mask": "window,causal"}, "window on varlen, causal on varlen"),
        ({"mask": "prefix,sinks"}, "prefix on flex, sinks on flex"),
        ({"dtype": "float32"}, "causal on flex"),
        ({"mask": "prefix", "n_head": 4}, "prefix on tiled"),
        ({"attention": "flex"}, "causal on flex"),
    ],
)
def test_the_kernel_table(settings, chosen):
    assert str(on_ampere(**settings)[0]) == chosen


def test_a_kernel_that_cannot_run_the_mask_is_refused():
    with pytest.raises(UserError, match="attention=varlen needs"):
        on_ampere(mask="prefix", attention="varlen")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("size", "window"), [(37, 1), (259, 9), (259, 300)])
def test_fused_kernels_equal_the_mask_written_as_a_loop(name, document_mask, size, window, device):
    rows = random_rows(random.Random(window), 2, size)
    settings = {"mask": name, "document_mask": document_mask, "window": window, "block_size": size}
    attend = on_ampere(device, **settings)[0].plan(layout_of(rows))[0]
    visible = visible_by_loop(name, rows, window, document_mask)
    assert_computes(attend, visible, torch.bfloat16, device, kv_heads=1 + window % 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", ["causal", "window,prefix"])
def test_the_start_up_check_passes_in_16_bits(mask, device):
    attention, cfg, machine = on_ampere(device, mask=mask, block_size=256)
    check(attention, cfg, machine)
    assert "tiled" not in str(attention)


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("name", RULES)
def test_flex_block_lists_match_the_dense_mask(name, document_mask):
    """Eager Flex ignores the lists, so its output cannot vouch for them."""
    rows = [[(300, 290), (340, 3)], [(640, 130)]]
    plan = plan_flex(Mask(name, 270, document_mask), layout_of(rows), torch.device("cpu"))
    blocks = plan.keywords["block_mask"]
    seen = visible_by_loop(name, rows, 270, document_mask).view(2, 5, 128, 5, 128).sum((2, 4))
    for counts, indices, expected in (
        (blocks.full_kv_num_blocks, blocks.full_kv_indices, seen == 128 * 128),
        (blocks.kv_num_blocks, blocks.kv_indices, (seen > 0) & (seen < 128 * 128)),
    ):
        for b in range(2):
            for i in range(5):
                listed = sorted(indices[b, 0, i, : counts[b, 0, i]].tolist())
                assert listed == expected[b, i].nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    "settings", [{"mask": "window,causal"}, {"mask": "prefix,sinks"}, {"document_mask": False}]
)
def test_the_model_is_one_graph_for_twenty_different_batches(settings):
    attention, cfg, machine = on_ampere(n_layer=2, block_size=64, **settings)
    model, rng = random_model().train(), random.Random(0)
    counter = CompileCounterWithBackend("aot_eager")
    loss = torch.compile(model.loss, backend=counter, fullgraph=True)
    for _ in range(20):
        layout, tokens = layout_of(random_rows(rng, 2, 64)), torch.randint(257, (2, 64))
        arguments = tokens, layout.position, attention.plan(layout), tokens.flip(1)
        with machine.autocast():
            total, expected = loss(*arguments)[0], model.loss(*arguments)[0]
        total.backward()
        assert total.item() == pytest.approx(expected.item(), rel=1e-2)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"mask": "window,causal"}, {"mask": "prefix"}, {"dtype": "float16"}]
)
def test_compiled_training_follows_the_cpu(tiny, settings):
    settings = tiny | {"block_size": 128} | settings
    cpu, gpu = run(settings, "cpu", dtype="auto"), run(settings, "gpu", device="cuda")
    assert lines(gpu)[-1]["val_loss"] == pytest.approx(lines(cpu)[-1]["val_loss"], abs=0.5)
    assert lines(gpu)[-1]["val_loss"] < 5
    run(settings, "gpu", dtype="auto", max_iters=8)  # from compiled on GPU to eager on CPU
    run(settings, "cpu", device="cuda", max_iters=8)
    assert lines(gpu)[-1]["step"] == lines(cpu)[-1]["step"] == 8


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["causal", "window,prefix"])
@torch.inference_mode()
def test_decoding_from_a_cuda_graph_equals_the_full_pass(mask):
    model, tokens = random_model(mask=mask, window=5), torch.randint(257, (2, 30))
    expected = logits_of(model, tokens, [[(30, 8)]] * 2)
    masks, tokens = layer_masks(model.cfg), tokens.cuda()
    decoder = Decoder(model.cuda(), masks, tokens[:, :8], prefix=8, size=30)
    for t in range(8, 30):
        decoder.feed(tokens[:, t : t + 1])
        torch.testing.assert_close(decoder.logits.cpu(), expected[:, t], atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_ranks_follow_one_process(tiny):
    settings = tiny | {"device": "cuda", "compile": False}
    shell("train.py", ranks=2, out_dir="two", **settings)
    expected = lines(run(settings, "one"))[-1]["val_loss"]
    assert lines("two")[-1]["val_loss"] == pytest.approx(expected, abs=0.05)
