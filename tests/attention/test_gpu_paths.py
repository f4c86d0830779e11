"""The GPU code: on a CPU as far as that can go, and on a card where there is one."""

import importlib
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import (
    BASIC,
    assert_computes,
    layout_of,
    lines,
    logits_of,
    mask_of,
    random_model,
    random_rows,
    run,
    shell,
    visible_by_loop,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

from attention.check import check
from attention.facts import layer_masks
from attention.kernels import plan_flex
from attention.kvcache import Decoder
from attention.plan import Attention
from config import Config
from system import card
from system.errors import UserError
from system.machine import Machine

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
        (
            {"mask": "widening,growing,half_heads"},
            "widening on varlen, growing on varlen, half_heads on flex",
        ),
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
@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize(("size", "window"), [(37, 1), (259, 9), (259, 300)])
def test_fused_kernels_equal_the_mask_written_as_a_loop(name, document_mask, size, window, device):
    rows = random_rows(random.Random(window), 2, size)
    settings = {"mask": name, "document_mask": document_mask, "window": window, "block_size": size}
    attend = on_ampere(device, **settings)[0].plan(layout_of(rows))[0]
    visible = visible_by_loop(name, rows, window, document_mask)
    assert_computes(attend, visible, torch.bfloat16, device, kv_heads=1 + window % 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", ["causal", "window,prefix", "growing,half_heads,separators"])
def test_the_start_up_check_passes_in_16_bits(mask, device):
    attention, cfg, machine = on_ampere(device, mask=mask, block_size=256)
    check(attention, cfg, machine)
    assert "tiled" not in str(attention)


@pytest.mark.parametrize("document_mask", [True, False])
@pytest.mark.parametrize("name", BASIC)
def test_flex_block_lists_match_the_dense_mask(name, document_mask):
    """Eager Flex ignores the lists, so its output cannot vouch for them."""
    rows = [[(300, 290), (340, 3)], [(640, 130)]]
    plan = plan_flex(mask_of(name, 270, document_mask), layout_of(rows), torch.device("cpu"))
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
    "settings",
    [
        {"mask": "window,causal"},
        {"mask": "prefix,separators"},
        {"document_mask": False},
        {"attention": "tiled"},
    ],
    ids=["varlen", "flex", "sdpa", "tiled"],
)
def test_no_kernel_recompiles_over_fifty_different_batches(settings):
    size = 300 if "attention" in settings else 64  # long enough for the number of tiles to vary
    attention, cfg, machine = on_ampere(n_layer=2, block_size=size, compile=True, **settings)
    model, rng = random_model().train(), random.Random(0)
    counter, graphs = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(model, backend=counter, fullgraph=attention.traceable)
    for i in range(50):
        layout, tokens = layout_of(random_rows(rng, 2, size)), torch.randint(257, (2, size))
        arguments = (
            tokens,
            layout.position,
            attention.plan(layout.holding(tokens).at(i / 49)),
            tokens.flip(1),
        )
        with machine.autocast():
            total = compiled(*arguments)[0]
            if i % 25 == 0:
                assert total.item() == pytest.approx(model(*arguments)[0].item(), rel=1e-2)
                total.backward()
        graphs.append(counter.frame_count)
    assert graphs[-1] == graphs[0] and (graphs[0] == 1 or not attention.traceable)


@pytest.mark.parametrize("kernel", ["varlen", "flex"])
def test_a_growing_window_does_not_recompile_at_every_step(kernel):
    attention, _, machine = on_ampere(
        mask="growing", window=4, n_layer=2, block_size=64, attention=kernel
    )
    model, counter = random_model(), CompileCounterWithBackend("aot_eager")
    compiled, tokens = (
        torch.compile(model, backend=counter, fullgraph=True),
        torch.randint(257, (2, 64)),
    )
    for step in range(21):
        layout = layout_of([[(60, 1), (4, 1)], [(64, 1)]]).at(step / 20)
        arguments = tokens, layout.position, attention.plan(layout), tokens.flip(1)
        with machine.autocast(), torch.no_grad():
            torch.testing.assert_close(
                compiled(*arguments)[1], model(*arguments)[1], atol=0.1, rtol=0
            )
    assert counter.frame_count <= 3  # the first width, any width, and the whole row


def test_tiles_are_not_given_to_cudnn(monkeypatch):
    allowed, sdpa = [], F.scaled_dot_product_attention

    def spy(*args, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    logits_of(random_model(), torch.randint(257, (1, 20)), [[(20, 1)]])
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_driver_or_card_that_is_too_old_names_the_build_to_install(monkeypatch):
    def old_driver(device):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). See")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    for capability, cause in ((old_driver, "driver.*too old"), (lambda _: (7, 0), "sm_70.*sm_75")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        with pytest.raises(UserError, match=f"{cause}.*cu126.*--device=cpu"):
            Machine(Config())


@pytest.mark.parametrize(
    ("generation", "installed", "used"),
    [
        (9, "FA3 FA4", "FA3"),
        (9, "FA4", "FA4"),
        (10, "FA3 FA4", "FA4"),
        (8, "FA3", "FA2"),
        (9, "", "FA2"),
    ],
)
def test_the_newest_flash_kernel_that_is_installed_and_fits_is_used(
    generation, installed, used, monkeypatch
):
    def activate(name):
        if name not in installed:
            raise ModuleNotFoundError(name)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (generation, 0))
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    if installed:  # else torch's own function, which finds neither package
        monkeypatch.setattr(torch.nn.attention, "activate_flash_attention_impl", activate)
    elif torch.cuda.is_available():
        pytest.skip("either may be installed here")
    assert card.use_newest_flash() == used


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", ["prefix", "window,causal"])
def test_the_compiled_loss_and_gradient_equal_the_eager_ones(mask, device):
    """On random weights, where a wrong kernel shows; a new model ignores its attention."""
    attention, _, machine = on_ampere(device, mask=mask, n_layer=2, window=9, block_size=256)
    model, layout = random_model().to(device), layout_of(random_rows(random.Random(1), 2, 256))
    tokens = torch.randint(257, (2, 256), device=device)
    arguments = tokens, layout.position.to(device), attention.plan(layout), tokens.flip(1)
    backend, results = "inductor" if device == "cuda" else "aot_eager", []
    for function in (model, torch.compile(model, backend=backend, fullgraph=True)):
        with machine.autocast():
            total, each = function(*arguments)
        results.append((each, *torch.autograd.grad(total, list(model.parameters()))))
    assert (results[0][0] - results[1][0]).abs().max() < 0.15
    for eager, compiled in zip(*results):
        assert (eager - compiled).norm() < 0.05 * eager.norm()


@pytest.mark.parametrize("mask", ["causal", "prefix"])
def test_a_compiled_model_under_ddp_is_cut_at_its_buckets_and_gives_the_eager_gradient(
    mask, monkeypatch
):
    """The cuts are what lets one bucket's gradients travel while the next are worked out."""
    attention, _, machine = on_ampere(mask=mask, n_layer=2, block_size=64)
    model, layout = random_model(), layout_of(random_rows(random.Random(1), 2, 64))
    tokens, counter = torch.randint(257, (2, 64)), CompileCounterWithBackend("aot_eager")

    def gradient(function):
        model.zero_grad()
        with machine.autocast():
            total, _ = function(tokens, layout.position, attention.plan(layout), tokens.flip(1))
        total.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    eager = gradient(model)
    model.compile(backend=counter, fullgraph=True)
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        compiled = gradient(DistributedDataParallel(model, bucket_cap_mb=0.06))
    finally:
        dist.destroy_process_group()
    assert counter.frame_count > 1 and (compiled - eager).norm() < 0.03 * eager.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"mask": "window,prefix"}, {"dtype": "float16"}])
def test_compiled_training_follows_the_cpu(tiny, settings):
    settings = tiny | {"block_size": 128} | settings
    cpu, gpu = run(settings, "cpu", dtype="auto"), run(settings, "gpu", device="cuda")
    for ours, expected in zip(lines(gpu), lines(cpu), strict=True):
        assert ours["train_loss"] == pytest.approx(expected["train_loss"], abs=0.03)
    assert lines(gpu)[-1]["val_loss"] == pytest.approx(lines(cpu)[-1]["val_loss"], abs=0.03)
    run(settings, "gpu", dtype="auto", max_iters=8)  # from compiled on GPU to eager on CPU
    run(settings, "cpu", device="cuda", max_iters=8)
    assert lines(gpu)[-1]["step"] == lines(cpu)[-1]["step"] == 8


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["causal", "window,prefix", "half_heads,separators"])
@torch.inference_mode()
def test_decoding_from_a_cuda_graph_equals_the_full_pass(mask):
    model, tokens = random_model(mask=mask, window=5), torch.randint(257, (2, 30))
    expected = logits_of(model, tokens, [[(30, 8)]] * 2)
    masks, tokens = layer_masks(model.cfg), tokens.cuda()
    decoder = Decoder(model.cuda(), masks, tokens[:, :8], prefix=8, size=30, progress=1.0)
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
