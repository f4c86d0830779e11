"""Oracles that share no code with the product, and ways to run it."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import forked
import numpy as np
import torch
from safetensors.torch import load_file

from attention.plan import Attention
from attention.rule import Mask
from config import Config
from data.layout import Layout
from model import GPT
from system.machine import Machine
from train import train

ROOT = Path(__file__).resolve().parents[1]
BASIC = ["causal", "window", "prefix", "sinks"]
GPT2 = dict(rope=False, norm="layer", qk_norm=False, activation="gelu", bias=True)
GPT2 |= dict(tie_embeddings=True)
# Each mask again, for one pair at a time. `x` holds all that a rule may ask for.
RULES = {
    "causal": lambda q, k, x: k <= q,
    "window": lambda q, k, x: k in range(q - x.W + 1, q + 1),
    "prefix": lambda q, k, x: k <= max(q, x.P - 1),
    "sinks": lambda q, k, x: k in range(q - x.W + 1, q + 1) or k in range(min(4, q + 1)),
    "dilated": lambda q, k, x: k in range(q, q - 2 * x.W, -2),
    "chunked": lambda q, k, x: k in range(q - q % x.W, q + 1),
    "half_heads": lambda q, k, x: k <= q and (x.h < x.H - x.H // 2 or k > q - x.W),
    "widening": lambda q, k, x: k in range(q - x.W - x.layer * x.W + 1, q + 1),
    "growing": lambda q, k, x: 0 <= q - k < max(x.W, x.progress * x.size),
    "separators": lambda q, k, x: k in range(q - x.W + 1, q + 1) or (k < q and x.token(k) == 10),
}


def mask_of(name, window=32, document_mask=True, layer=0, **settings):
    shape = {"n_head": 2, "n_embd": 32, "block_size": 4096} | settings
    return Mask(Config(mask=name, window=window, document_mask=document_mask, **shape), layer)


def random_rows(rng, count, size):
    """Rows of (length, P) pieces, with one-token documents and whole-row ones among them."""
    rows = []
    for _ in range(count):
        row, left = [], size
        while left:
            length = min(left, rng.choice([1, 2, rng.randint(1, 40), rng.randint(1, size), size]))
            row.append((length, rng.randint(1, length)))
            left -= length
        rows.append(row)
    return rows


def layout_of(rows):
    lengths, prefixes = zip(*(piece for row in rows for piece in row))
    return Layout.of(torch.tensor(lengths), torch.tensor(prefixes), sum(lengths) // len(rows))


def visible_by_loop(name, rows, window, document_mask, tokens=None, H=2, layer=0, progress=1.0):
    """(B, heads, T, T), with one head if all agree."""
    grids, heads = [], range(H if name == "half_heads" else 1)
    x = SimpleNamespace(W=window, H=H, layer=layer, progress=progress)
    for (b, row), x.h in product(enumerate(rows), heads):
        x.size, start, grid = sum(length for length, _ in row), 0, []
        text = [0] * x.size if tokens is None else tokens[b].tolist()
        for length, x.P in row:
            x.token = lambda k, text=text, start=start: text[start + k]
            for q in range(length):
                keys = range(-start, x.size - start)
                inside = range(length) if document_mask else keys
                grid.append([k in inside and RULES[name](q, k, x) for k in keys])
            start += length
        grids.append(grid)
    return torch.tensor(grids).unflatten(0, (len(rows), -1))


def attention_by_formula(q, k, v, visible=None):
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if visible is not None:
        scores = scores.masked_fill(~visible.to(q.device), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def assert_computes(attend, visible, dtype=torch.float32, device="cpu", kv_heads=2, H=2):
    """The output and all three gradients."""
    B, _, T, _ = visible.shape
    q, k, v, weight = (
        torch.randn(B, T, h, 16).to(device, dtype) for h in (H, kv_heads, kv_heads, H)
    )
    ours = [x.clone().requires_grad_() for x in (q, k, v)]
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    y, expected = attend(*ours), attention_by_formula(*exact, visible)
    got = y, *torch.autograd.grad((y * weight).sum(), ours)
    want = expected, *torch.autograd.grad((expected * weight).sum(), exact)
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    for a, b in zip(got, want):
        torch.testing.assert_close(a.double(), b, atol=tolerance, rtol=tolerance)


def random_model(vocab_size=257, **settings):
    """A new model's output projections are zero, which would hide any fault in attention."""
    cfg = Config(**{"n_layer": 2, "n_head": 2, "n_embd": 32, "device": "cpu"} | settings)
    model = GPT(cfg, vocab_size).eval()
    with torch.no_grad():
        for p in model.parameters():
            p.normal_(mean=float(p.ndim == 1), std=p.shape[-1] ** -0.5)
    return model


def logits_of(model, tokens, rows, progress=1.0):
    layout, cfg = layout_of(rows).holding(tokens).at(progress), model.cfg
    positions = layout.position if cfg.document_mask else torch.arange(tokens.shape[1])[None]
    return model.logits(model.states(tokens, positions, Attention(cfg, Machine(cfg)).plan(layout)))


def run(settings, out_dir, **more):
    train(settings | more | {"out_dir": str(out_dir)})
    return Path(out_dir)


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def command(script, *args, ranks=0, **settings):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc_per_node={ranks}"] if ranks else []
    return [sys.executable, *launcher, str(ROOT / script), *map(str, args), *flags(settings)]


def shell(script, *args, ok=True, ranks=0, **settings):
    """Runs a command in a process of its own, forked from one that has only torch imported."""
    line = command(script, *args, ranks=ranks, **settings)
    if ranks:
        done = subprocess.run(line, capture_output=True, text=True, timeout=500)
    else:
        done = forked.run(line[1:])
    assert (done.returncode == 0) == ok, done.stderr
    return done


def lines(folder):
    """metrics.jsonl, less what depends on the clock."""
    parsed = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in x.items() if k not in ("seconds", "tokens_per_s")} for x in parsed]


def tensors(folder, name="checkpoint.safetensors"):
    return {key: value.clone() for key, value in load_file(Path(folder) / name).items()}


def assert_same_run(a, b, tolerance=0.0):
    torch.testing.assert_close(tensors(a), tensors(b), atol=tolerance, rtol=tolerance)
    for x, y in zip(lines(a), lines(b), strict=True):
        torch.testing.assert_close(x, y, atol=tolerance, rtol=tolerance)


def edited_copy(*edits, folder="source"):
    """A copy of the product with each (file, old text, new text) applied, as a user would."""
    if not Path(folder).exists():
        ignored = shutil.ignore_patterns(
            ".*", "__pycache__", "bench", "out", "tests", "docs", "build", "*.egg-info"
        )
        shutil.copytree(ROOT, folder, ignore=ignored)
    for file, old, new in edits:
        text = Path(folder, file).read_text()
        assert text.count(old) == 1, (file, old)
        Path(folder, file).write_text(text.replace(old, new))
    return Path(folder).resolve()


def write_shards(folder):
    """nanoGPT's two files, with a few of GPT-2's ids in short documents."""
    Path(folder).mkdir()
    for side, count in (("train", 3000), ("val", 100)):
        np.random.default_rng(count).integers(50240, 50257, count, "u2").tofile(
            f"{folder}/{side}.bin"
        )
    return folder
