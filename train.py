"""Train a model under an attention mask. The same command again continues the run.

python train.py configs/masks/prefix.yaml --data=book.txt
torchrun --standalone --nproc_per_node=8 train.py configs/124m.yaml configs/fineweb_edu.yaml
"""

import cli
from errors import UserError, one_line_errors

if __name__ == "__main__":  # before torch loads, so that --help and typos are answered at once
    with one_line_errors():
        GIVEN = cli.Parser(__doc__, cli.TRAIN_KEYS).settings()

import sys
import time
from typing import Any

import torch

from attention import Attention
from check import check
from checkpoint import Progress
from config import Config
from data import prepare
from data.batches import count_targets, count_tokens, prefix_at_split
from data.packing import TrainingRows
from data.shards import Corpus
from machine import Machine, naming_memory
from optim import Optimizer
from origin import Origin
from runs import RunFolder
from scoring import Scorer
from validation import Validation


def train(given: dict[str, Any]) -> None:
    # Build and check everything before the run's folder is touched.
    origin = Origin(given)
    cfg = origin.cfg
    machine = Machine(cfg)
    attention = Attention(cfg, machine)
    data = prepare.load(cfg, origin.tokenizer)
    validation = Validation(data, cfg)
    check(attention, cfg, machine)
    model = origin.model().to(machine.device)
    scorer = Scorer(model, attention, cfg, machine)
    run = RunFolder(cfg, machine, attention.masks, data.train.fingerprint, validation.fingerprint)
    summary = {
        "run": run.path,
        "model": f"{sum(p.numel() for p in model.parameters()):,} parameters on {machine}",
        "attention": f"{attention}; checked against the reference and for leaks",
        "validation": validation,
    }

    if cfg.eval_only:
        with run.claimed(), run.logging(0, summary):
            run.log(Progress().totals() | validation.evaluate(scorer))
        return

    stream = open_stream(data.train, cfg)
    optimizer = Optimizer(model, cfg, machine)
    mfu_per_rate = scorer.share_of_peak(data.train, stream)

    with run.claimed():
        progress = run.resume(model, optimizer)
        if progress.step >= cfg.max_iters and "val_loss" in progress.line:
            return machine.say(
                f"this run is finished; to train it further, add --out_dir={run.path} "
                "and raise --max_iters"
            )
        stream.seek(progress.cursor)
        if machine.compile:
            scorer.warm_up(data.train)
            optimizer.gradient.zero_()
        machine.catch_signals()

        with run.logging(progress.step, summary | {"data": stream}, mfu_per_rate):
            while True:
                # Report on the step just taken. A resumed run finds its line in the checkpoint.
                if evaluation_due(progress.step, cfg) and "val_loss" not in progress.line:
                    progress.line |= validation.evaluate(scorer)
                    run.keep_if_best(model, progress)
                if progress.line:
                    run.log(progress.totals() | progress.line)

                # Signals and clocks differ among the ranks, which must all act at the same step.
                stop_signal, save = machine.highest(machine.stop_signal, run.save_due(progress))
                done = progress.step >= cfg.max_iters
                if save or stop_signal or done:
                    run.save(model, optimizer, progress)
                if stop_signal or done:
                    break

                train_step(scorer, optimizer, data.train, stream, progress)

    if stop_signal:
        machine.say(f"stopped at step {progress.step}; the same command continues the run")
        sys.exit(128 + stop_signal)
    machine.say(f"done; sample with --init_from={run.path}")


def train_step(
    scorer: Scorer, optimizer: Optimizer, corpus: Corpus, stream: TrainingRows, progress: Progress
) -> None:
    cfg, machine, started = scorer.cfg, scorer.machine, time.perf_counter()
    rows = stream.take(cfg.global_batch_size)  # every rank takes the same rows, and runs its share
    if cfg.suffix_loss or scorer.reads_split:
        rows = prefix_at_split(rows)
    if cfg.dropout:  # a function of the step, so that a resumed run draws the same numbers
        torch.manual_seed(hash((cfg.seed, progress.step, machine.rank)))

    # Every target of the step weighs the same, however ranks and micro-batches share them out.
    targets = count_targets(rows)
    loss = torch.zeros((), device=machine.device)
    for batch in scorer.batches(corpus, rows):
        total, _ = scorer(batch)
        (total * (optimizer.loss_scale / targets)).backward()
        loss += total.detach() / targets
    grad_norm = optimizer.step(progress.step)

    progress.step += 1
    progress.tokens += count_tokens(rows)
    progress.targets += targets
    progress.cursor = stream.cursor
    progress.line = {}
    step = progress.step
    if step == 1 or step % cfg.log_interval == 0 or evaluation_due(step, cfg):
        # Only here does the host wait for the device.
        progress.line = {"train_loss": machine.sum(loss).item(), "grad_norm": grad_norm.item()}
        if not (loss + grad_norm).isfinite():
            raise UserError(
                f"the run diverged: its loss or gradient is not finite at step {step}. No "
                "checkpoint was replaced; lower muon_lr and learning_rate, in a new out_dir"
            )
    progress.seconds += time.perf_counter() - started


def evaluation_due(step: int, cfg: Config) -> bool:
    if step >= cfg.max_iters:
        return True
    if step == 0:
        return bool(cfg.init_from)  # a new model's loss is known: the log of the vocabulary's size
    return cfg.eval_interval > 0 and step % cfg.eval_interval == 0


def open_stream(corpus: Corpus, cfg: Config) -> TrainingRows:
    if corpus.bounds[-1] < cfg.global_batch_size * cfg.block_size:
        raise UserError(
            f"data={cfg.data} gives {corpus.bounds[-1]:,} training tokens, too few for one batch; "
            f"lower global_batch_size={cfg.global_batch_size} or block_size={cfg.block_size}"
        )
    return TrainingRows(corpus.bounds, cfg.block_size, cfg.seed)


if __name__ == "__main__":
    with one_line_errors(), naming_memory("lower micro_batch_size, which keeps the same batches"):
        train(GIVEN)
