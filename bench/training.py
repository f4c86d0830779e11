"""Training steps, and what surrounds them."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.amp import GradScaler

from attention import facts
from attention.check import check
from attention.kernels import heads_first, plan_sdpa
from attention.plan import Attention
from bench.common import MASKS, last_line, peak_megabytes, race, script, write_shards
from bench.kernels import plan_dense_sdpa
from bench.peer import peer_step
from config import Config
from data import prepare
from data.batches import Batches, ahead, training_steps
from data.packing import Piece, TrainingRows
from optim import parameter_groups
from store.settings import resolve
from system import cli, engine
from system.machine import Machine
from train import backward, update

SMALL = {"n_layer": 4, "n_head": 4, "n_embd": 256, "window": 128, "device": "cpu"}
TOY = {"n_layer": 1, "n_head": 2, "n_embd": 32, "block_size": 64, "global_batch_size": 2}
VOCABULARY = {"bytes": 257, "gpt2": 50257}


def synthetic(folder: Path, tokenizer: str, mean: int, tokens: int = 4_000_000) -> dict[str, Any]:
    path = folder / f"{tokenizer}-{mean}-{tokens}"
    return {
        "data": str(write_shards(path, tokens, mean, VOCABULARY[tokenizer])),
        "tokenizer": tokenizer,
    }


class Training:
    """What train.py builds. A call is one of its steps."""

    def __init__(self, settings: dict[str, Any], planner: Callable | None = None) -> None:
        self.cfg, start = resolve({"max_iters": 10**6, "eval_interval": 0} | settings)
        machine = Machine(self.cfg)
        attention, model = Attention(self.cfg, machine), start.model(self.cfg).to(machine.device)
        if planner:
            attention.kernel = lambda *_: ("baseline", planner)
        self.corpus = prepare.load(self.cfg, start.tokenizer(self.cfg)).train
        self.model, self.attention, self.machine, self.step = model, attention, machine, 0
        if machine.compile:
            model.compile(fullgraph=attention.traceable)
        self.optimizer = engine.make_optimizer(parameter_groups(model, self.cfg))
        self.scaler = GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
        self.steps = ahead(self.steps_over(self.corpus.bounds))

    def steps_over(self, bounds: np.ndarray) -> Iterator:
        stream = TrainingRows(bounds, self.cfg.block_size, self.cfg.seed)
        return training_steps(self.corpus, stream, self.cfg, self.machine)

    def __call__(self, steps: int = 1) -> None:
        for batches, _ in islice(self.steps, steps):
            backward(self.model, self.attention, self.scaler, batches, 1.0)
            update(self.model, self.optimizer, self.scaler, self.cfg, self.step)
            self.step, self.tokens = self.step + 1, batches.source_tokens


def transformers_step(settings: dict[str, Any]) -> Callable[[], None]:
    from transformers import GPT2Config, GPT2LMHeadModel

    cfg, vocab_size = Config(**settings), VOCABULARY[settings["tokenizer"]]
    shape = {"n_layer": cfg.n_layer, "n_head": cfg.n_head, "n_embd": cfg.n_embd}
    rest = {
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "resid_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=vocab_size, n_positions=cfg.block_size, **shape, **rest)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        tokens = torch.randint(vocab_size, (cfg.global_batch_size, cfg.block_size))
        F.cross_entropy(
            model(tokens, use_cache=False).logits.flatten(0, 1), tokens.flatten()
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def step(folder: Path, toy: bool) -> None:
    for tokenizer, rows, size, rounds in (("bytes", 1, 4096, 30), ("gpt2", 4, 1024, 5)):
        settings = SMALL | synthetic(folder, tokenizer, 512)
        settings |= TOY if toy else {"global_batch_size": rows, "block_size": size}
        plain = cli.Parser(None, cli.TRAIN_KEYS).settings(["gpt2_switches.yaml"])
        plain["document_mask"] = False
        jobs: dict[str, Callable] = {name: Training(settings | {"mask": name}) for name in MASKS}
        jobs["GPT-2 switches"] = Training(settings | plain, plan_sdpa)
        jobs["transformers"] = transformers_step(settings)
        seconds = race(jobs, 1 if toy else rounds, fmean)  # the mean, since rows differ in cost
        print(f"4 layers of 256, {tokenizer}, {rows} x {size}, documents of mean 512")
        for name, s in seconds.items():
            rate = settings["global_batch_size"] * settings["block_size"] / s
            print(
                f"  {name:15}{rate:7,.0f} tokens/s, {seconds['transformers'] / s:.1f}x transformers"
            )
        for job in () if toy else ("Training", "transformers_step"):
            code = f"from bench.training import *; job = {job}({settings}); job(); job(); job()"
            print(f"  peak memory of {job}: {peak_megabytes(code):,.0f} MB")


def scaling(folder: Path, toy: bool) -> None:
    """Documents of one length, since longer rows would otherwise also cut fewer long ones."""
    settings = SMALL | synthetic(folder, "bytes", 512) | (TOY if toy else {})
    jobs = {}
    for size in [512, 1024] if toy else [4096, 8192, 16384, 32768]:
        jobs[str(size)] = job = Training(settings | {"global_batch_size": 1, "block_size": size})
        job.steps = job.steps_over(np.arange(0, 2**21, 512))
    for size, s in race(jobs, 3).items():
        print(f"row {size:>5}, documents of 512: {s:.2f} s, {1e6 * s / int(size):.0f} us per token")


def long_rows(folder: Path, toy: bool) -> None:
    """The demo model under a window of 32, on one long document."""
    text, unit = folder / "long.txt", 128 if toy else 8192
    text.write_bytes(bytes(np.random.default_rng(0).integers(97, 123, 400 * unit, np.uint8)))
    settings = {"data": str(text), "mask": "window", "global_batch_size": 1, "device": "cpu"}
    jobs = {str(size): Training(settings | {"block_size": size}) for size in (unit, 4 * unit)}
    for size, s in race(jobs, 3).items():
        print(f"row {size}: {1e6 * s / int(size):.1f} us per token")
    waits = [seconds_until("data:", folder, settings | {"block_size": 4 * unit}) for _ in range(3)]
    print(f"row {4 * unit}: train.py is ready for its first step after {sorted(waits)[1]:.1f} s")
    code = f"from bench.training import *; plan_only({settings | {'block_size': 16 * unit}})"
    print(f"row {16 * unit}: start-up and planning peak at {peak_megabytes(code):,.0f} MB")


def plan_only(settings: dict[str, Any]) -> None:
    job = Training(settings)
    check(job.attention, job.cfg, job.machine)
    facts.fingerprint(job.cfg)
    for batch in next(job.steps)[0]:
        job.attention.plan(batch.layout)


def seconds_until(word: str, folder: Path, settings: dict[str, Any]) -> float:
    """From launching train.py to its first line that starts with `word`."""
    out_dir, started = folder / f"start{len(list(folder.iterdir()))}", time.perf_counter()
    flags = [f"--{key}={value}" for key, value in (settings | {"out_dir": out_dir}).items()]
    command = [sys.executable, str(cli.HOME / "train.py"), "--device=cpu", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr or () if line.startswith(word))
        process.kill()
        return time.perf_counter() - started


def overhead(folder: Path, toy: bool) -> None:
    small = SMALL | synthetic(folder, "bytes", 512) | {"global_batch_size": 1, "block_size": 4096}
    for label, settings in (("demo", {"device": "cpu"}), ("4 layers of 256, row 4096", small)):
        for name in MASKS:
            job = Training((small | TOY if toy else settings) | {"mask": name})
            steps = job.steps_over(job.corpus.bounds)

            def feed(job: Training = job, steps: Iterator = steps) -> None:
                for batch in next(steps)[0]:
                    job.attention.plan(batch.layout)

            s = race({"step": job, "feed": feed}, 2 if toy else 15)
            print(
                f"{label}, {name}: packing, loading and planning take {s['feed'] / s['step']:.1%}"
            )

    wide = {"block_size": 1024, "global_batch_size": 512, "micro_batch_size": 32}
    job = Training(TOY | wide | synthetic(folder, "gpt2", 690) | {"device": "cpu"})
    rows = 512 if toy else 8192  # enough to pack several buffers
    steps = job.steps_over(job.corpus.bounds)
    s = race({"load": lambda: [list(batches) for batches, _ in islice(steps, rows // 512)]}, 3)
    print(f"the loader alone, FineWeb's lengths: {rows * 1024 / s['load'] / 1e6:.1f}M tokens/s")


def prefixes_job(settings: dict[str, Any], stride: int) -> Callable[[], None]:
    """One document's gradient. Stride 0 is the naive way: a padded, unmasked copy per prefix."""
    job = Training(settings | {"mask": "every_prefix", "stride": stride or 1})
    n, model = job.cfg.block_size, job.model

    def packed() -> None:
        batches = Batches(job.corpus, [[Piece(0, n, 1)]], job.cfg, job.machine)
        backward(model, job.attention, job.scaler, batches, 1.0)

    def naive() -> None:
        tokens, index = torch.from_numpy(job.corpus.take(np.arange(n + 1))), torch.arange(n)
        real = (index <= index[:, None])[:, None, None]
        attend = partial(heads_first, F.scaled_dot_product_attention, attn_mask=real)
        states = model.states(tokens[:-1].expand(n, n), index[None], [attend] * job.cfg.n_layer)
        F.cross_entropy(model.logits(states[index, index]), tokens[1:], reduction="sum").backward()

    return packed if stride else naive


def every_prefix(folder: Path, toy: bool) -> None:
    settings = synthetic(folder, "bytes", 512) | (TOY if toy else {"block_size": 256})
    settings |= {"device": "cpu"}
    jobs = {"naive": (settings, 0)}
    for stride, rows in product((1, 16), (8, 16)):
        jobs[f"stride {stride}, micro-batch {rows}"] = settings | {"micro_batch_size": rows}, stride
    s = race({name: prefixes_job(*job) for name, job in jobs.items()}, 1 if toy else 9)
    for name, job in jobs.items():
        code = f"from bench.training import *; prefixes_job(*{job})()"
        peak = "" if toy else f", peak {peak_megabytes(code):,.0f} MB"
        print(f"demo model, n = 256, {name}: {s[name]:.3f} s, {s['naive'] / s[name]:.2f}x{peak}")


def startup(folder: Path, toy: bool) -> None:
    settings = synthetic(folder, "bytes", 512) if toy else {}

    jobs = {
        "import torch": lambda: subprocess.run([sys.executable, "-c", "import torch"]),
        "train.py --help": lambda: script("train.py", "--help"),
        "the demo's first step": lambda: seconds_until("step 1:", folder, settings),
    }
    for name, s in race(jobs, 0 if toy else 5).items():
        print(f"{name}: {s:.2f} s")


def memory(folder: Path, toy: bool) -> None:
    """Needs Linux. The prefix mask gives the most varied shapes."""
    settings = TOY | synthetic(folder, "bytes", 512) if toy else {}
    job = Training(settings | {"mask": "prefix", "device": "cpu"})
    sizes = []
    for _ in range(10):
        job(1 if toy else Config.max_iters)
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 // 2**20)
    print(f"resident MB after 1 to 10 times the demo's steps: {sizes}")


def model_124m(folder: Path, toy: bool, config: str) -> dict[str, Any]:
    settings = cli.Parser(None, cli.TRAIN_KEYS).settings([config])
    return (
        settings
        | synthetic(folder, "gpt2", 690, 20_000_000 // (100 if toy else 1))
        | (TOY if toy else {})
    )


def throughput(folder: Path, toy: bool) -> None:
    settings = model_124m(folder, toy, "124m.yaml")
    settings |= {"max_iters": 2 if toy else 10, "log_interval": 5, "eval_tokens": 1024}
    rates, cfg = {}, Config(**settings)
    for name in MASKS:
        script("train.py", **settings | {"mask": name, "out_dir": folder / name})
        line = last_line(folder / name)
        rates[name], mfu = line["tokens_per_s"], f", MFU {line['mfu']:.1%}" if "mfu" in line else ""
        print(
            f"124M at 1,024 through train.py, {name}: {rates[name]:,.0f} tokens/s{mfu}, "
            f"{rates[name] / rates['causal']:.2f}x causal"
        )
    peer = cfg.global_batch_size * cfg.block_size / race({"peer": peer_step(cfg)}, 3)["peer"]
    print(f"nanoGPT's recipe: {peer:,.0f} tokens/s; causal is {rates['causal'] / peer:.2f}x that")


def long_context(folder: Path, toy: bool) -> None:
    settings = model_124m(folder, toy, "124m_8k.yaml") | {"global_batch_size": 2 if toy else 16}
    for name in MASKS:
        masked = settings | {"mask": name}
        ours = Training(masked)
        s = race({"ours": ours, "dense": Training(masked, plan_dense_sdpa)}, 1 if toy else 3)
        rate = ours.tokens / s["ours"]
        print(
            f"124M at 8,192, {name}: {rate:,.0f} tokens/s, {s['dense'] / s['ours']:.2f}x dense SDPA"
        )
