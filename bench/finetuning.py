"""A step of fine-tuning an open model beside transformers', on the same documents, with AdamW."""

from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from bench.common import document_bounds, peak_megabytes, race, write_shards
from bench.training import Training
from data.batches import Batches, ahead
from data.packing import Piece, Row, TrainingRows

MODEL, ROWS, SIZE, STEPS = "HuggingFaceTB/SmolLM2-135M", 2, 512, 4


def steps_of(mean: int, size: int) -> list[list[Row]]:
    """The rows of a few steps: of one document each if `mean` is 0, else packed."""
    if not mean:
        return [[[Piece(0, size, 1)]] * ROWS] * STEPS
    stream = TrainingRows(document_bounds(300 * size, mean), size, seed=0)
    return [stream.take(ROWS) for _ in range(STEPS)]


def ours(settings: dict[str, Any], mean: int) -> Callable[[], None]:
    job = Training(settings)
    rows = cycle(steps_of(mean, job.cfg.block_size))
    job.steps = ahead((Batches(job.corpus, r, job.cfg, job.machine), None) for r in rows)
    return job


def theirs(settings: dict[str, Any], mean: int) -> Callable[[], None]:
    """Each step's documents are padded to the longest, as transformers' collator does."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(settings["init_from"], dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    steps = cycle(steps_of(mean, settings["block_size"]))

    def step() -> None:
        documents = [torch.randint(1, 256, (p.length,)) for row in next(steps) for p in row]
        ids = pad_sequence(documents, batch_first=True)
        labels, real = ids.masked_fill(ids == 0, -100), ids > 0 if mean else None
        model(ids, attention_mask=real, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_cpu(folder: Path, toy: bool) -> None:
    data = write_shards(folder / "ids", 400_000, 200, 256)
    settings = {"init_from": MODEL, "data": str(data), "block_size": SIZE, "device": "cpu"}
    settings |= {"global_batch_size": ROWS}
    if toy:
        from transformers import LlamaConfig, LlamaForCausalLM

        shape = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=257)
        LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **shape)).save_pretrained(
            folder / "toy"
        )
        settings |= {"init_from": str(folder / "toy"), "block_size": 64}
    for label, mean in (("full rows", 0), ("documents of mean 200", 200)):
        s = race(
            {f.__name__: f(settings, mean) for f in (ours, theirs)}, 1 if toy else STEPS, fmean
        )
        print(
            f"{ROWS} x {settings['block_size']}, {label}: {s['ours']:.2f} s a step, transformers "
            f"{s['theirs']:.2f}: {s['theirs'] / s['ours']:.2f}x"
        )
    for name in () if toy else ("ours", "theirs"):
        code = f"from bench.finetuning import *; job = {name}({settings}, 0); job(); job()"
        print(f"peak memory of {name}, on full rows: {peak_megabytes(code):,.0f} MB")
