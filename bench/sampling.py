"""Generation beside transformers' `generate`, on the same weights. Neither side stops early."""

import contextlib
import io
from pathlib import Path
from typing import Any

import torch

from bench.common import race, script
from bench.training import TOY, synthetic
from data.hub import SHORT_NAMES
from export import export
from nanomask import load
from sample import generate

OPEN_MODELS = ("gpt2", 1), ("HuggingFaceTB/SmolLM2-135M", 1), ("HuggingFaceTB/SmolLM2-135M", 8)


def compare(label: str, ours: object, theirs: object, new: int, **settings: Any) -> None:
    from transformers import AutoModelForCausalLM

    model = load(str(ours), max_new_tokens=new, **settings)
    cfg, machine = model.cfg, model.machine
    peer = AutoModelForCausalLM.from_pretrained(theirs, dtype=machine.dtype).to(machine.device)
    prompt = torch.arange(32, 64, device=machine.device).repeat(cfg.num_samples, 1)
    options = {"do_sample": True, "temperature": cfg.temperature, "top_k": cfg.top_k}
    options |= {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    jobs = {
        "ours": lambda: list(generate(model.gpt, prompt[0].tolist(), cfg, prompt[0, :0])),
        "theirs": lambda: peer.generate(prompt, attention_mask=torch.ones_like(prompt), **options),
    }
    rate = {name: cfg.num_samples * new / s for name, s in race(jobs, 2).items()}
    print(
        f"{label}, {cfg.num_samples} x {new} tokens: {rate['ours']:,.1f} tokens/s, transformers "
        f"{rate['theirs']:,.1f}: {rate['ours'] / rate['theirs']:.2f}x"
    )


def on_cpu(folder: Path, toy: bool) -> None:
    settings = TOY | synthetic(folder, "bytes", 512) if toy else {}
    script(
        "train.py", out_dir=folder / "demo", max_iters=1 if toy else 30, device="cpu", **settings
    )
    with contextlib.redirect_stdout(io.StringIO()):
        export(str(folder / "demo"), folder / "exported")
    for samples in (1, 16):
        where = folder / "demo", folder / "exported"
        compare("demo model", *where, 8 if toy else 224, num_samples=samples, device="cpu")
    for name, samples in () if toy else OPEN_MODELS:
        compare(name, name, SHORT_NAMES.get(name, name), 224, num_samples=samples, device="cpu")


def on_gpu(folder: Path, toy: bool) -> None:
    """GPT-2's shape with random weights, which needs no download."""
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_layer": 1, "n_head": 2, "n_embd": 32} if toy else {}
    GPT2LMHeadModel(GPT2Config(**shape)).save_pretrained(folder / "random")
    compare("124M", folder / "random", folder / "random", 8 if toy else 224)
