"""Train a model under an attention mask. The same command again continues the run.

python train.py configs/masks/prefix.yaml --data=book.txt
torchrun --standalone --nproc_per_node=8 train.py configs/124m.yaml configs/fineweb.yaml
"""

import math
import time
from typing import Any

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from attention.check import check
from attention.mfu import share_of_peak
from attention.plan import Attention
from config import Config
from data import prepare
from data.batches import Batches, ahead, training_steps
from data.packing import Piece, TrainingRows
from data.shards import Corpus
from optim import parameter_groups, rate_factor
from store import identity
from store.checkpoint import Tally
from store.runs import RunFolder
from store.settings import resolve
from system import cli, engine
from system.errors import UserError, one_line_errors, say
from system.machine import Machine, Stopped, naming_memory, require_room, seed_everything
from validation import Validation


def backward(
    model: nn.Module, attention: Attention, scaler: GradScaler, batches: Batches, progress: float
) -> Tensor:
    """The gradient of the mean loss over a step's targets. Returns this rank's part of the loss."""
    machine = batches.machine
    loss = torch.zeros((), device=machine.device)
    for i, batch in enumerate(batches, start=1):
        attends = attention.plan(batch.layout.at(progress))
        with engine.communicating(model, now=i == len(batches)):
            with machine.autocast():
                total, _ = model(batch.inputs, batch.positions, attends, batch.targets)
            # Every target weighs the same, however ranks and micro-batches share them out.
            part = total / batches.targets
            scaler.scale(part * machine.world_size).backward()  # DDP averages over the ranks
        loss += part.detach()
    return loss


def update(
    model: nn.Module, optimizer: Optimizer, scaler: GradScaler, cfg: Config, step: int
) -> Tensor:
    """Sets the rates, clips, and takes the step. Returns the gradient's norm."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * rate_factor(cfg, step)
    scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
    scaler.step(optimizer)  # the scaler acts only in float16, where it skips a step that overflowed
    scaler.update()
    model.zero_grad()
    return grad_norm


def train(given: dict[str, Any]) -> None:
    # Build and check everything before the run's folder is touched.
    cfg, start = resolve(given)
    machine = Machine(cfg)
    require_room(cfg, machine, start.vocab_size(cfg))
    attention = Attention(cfg, machine)
    data, origin = prepare.load(cfg, start.tokenizer(cfg)), start.describe(cfg)
    cfg = identity.place(cfg, given, data, origin)
    stream = None if cfg.eval_only else open_stream(data.train, cfg)
    validation = Validation(data, attention, cfg, machine)
    check(attention, cfg, machine)
    model = start.model(cfg).to(machine.device)
    if machine.compile:
        model.compile(fullgraph=attention.traceable)
    run = RunFolder(cfg, machine, data, origin)
    summary = {
        "run": run.path,
        "model": f"{sum(p.numel() for p in model.parameters()):,} parameters on {machine}",
        "attention": f"{attention}; checked against the reference and for leaks",
        "validation": validation.held_out,
    }

    if stream is None:
        with run.claimed(), run.logging(0, summary):
            run.log(Tally().totals() | validation.evaluate(model, start.progress))
        return

    first_step, _ = next(training_steps(data.train, stream, cfg, machine))
    mfu_per_rate = share_of_peak(model, attention.masks, first_step)

    with run.claimed():
        optimizer = engine.make_optimizer(parameter_groups(model, cfg))
        scaler = GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
        tally = run.resume(model, optimizer, scaler) or Tally(cursor=start.cursor(cfg, data))
        if tally.step >= cfg.max_iters and "val_loss" in tally.line:
            run.mend_log(tally)
            return say(
                f"this run is finished; to train it further, add --out_dir={run.path} "
                "and raise --max_iters"
            )
        parallel = engine.parallel(model)
        if machine.compile or machine.world_size > 1:
            # A pass that is thrown away: it compiles, and fixes the order in which DDP adds up.
            stub = [[Piece(0, 1, 1)] * min(2, cfg.block_size)] * machine.world_size
            backward(parallel, attention, scaler, Batches(data.train, stub, cfg, machine), 0.0)
            model.zero_grad()
        stream.seek(tally.cursor)
        steps, save = ahead(training_steps(data.train, stream, cfg, machine)), False
        machine.catch_signals()

        with run.logging(tally.step, summary | {"data": stream}, mfu_per_rate):
            while True:
                # Report on the step just taken. A resumed run finds its line in the checkpoint.
                if evaluation_due(tally.step, cfg) and "val_loss" not in tally.line:
                    tally.line |= validation.evaluate(model, cfg.progress_at(tally.step))
                    run.keep_if_best(model, tally)
                if tally.line:
                    run.log(tally.totals() | tally.line)
                last = tally.step >= cfg.max_iters or machine.stop_signal
                if save or last:
                    run.save(model, optimizer, scaler, tally)
                if last:
                    break

                started = time.perf_counter()
                seed_everything(cfg.seed, tally.step, machine.rank)  # the same when resumed
                batches, cursor = next(steps)
                loss = backward(parallel, attention, scaler, batches, cfg.progress_at(tally.step))
                grad_norm = update(model, optimizer, scaler, cfg, tally.step)

                tally.advance(batches.source_tokens, batches.targets, cursor)
                save = machine.agree(run.save_due(tally))
                if logging_due(tally.step, cfg):  # here the host waits for the device
                    tally.line = measured(machine.sum(loss), grad_norm, scaler, tally.step)
                elif save or machine.stop_signal:
                    loss.item()  # so that the time until the device is done counts as training
                tally.seconds += time.perf_counter() - started

    if machine.stop_signal:
        say(f"stopped at step {tally.step}; the same command continues the run")
        raise Stopped(machine.stop_signal)
    say(f"done; sample with --init_from={run.path}")


def measured(loss: Tensor, grad_norm: Tensor, scaler: GradScaler, step: int) -> dict[str, float]:
    if scaler.get_scale() > 1:  # float16 skipped a step with no finite norm, and will try again
        grad_norm = grad_norm.nan_to_num(0, 0)
    if not (loss + grad_norm).isfinite():
        raise UserError(
            f"the run diverged: its loss or gradient is not finite at step {step}. No "
            "checkpoint was replaced; lower muon_lr and learning_rate, in a new out_dir"
        )
    return {"train_loss": loss.item(), "grad_norm": grad_norm.item()}


def logging_due(step: int, cfg: Config) -> bool:
    return step == 1 or step % cfg.log_interval == 0 or evaluation_due(step, cfg)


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
    return TrainingRows(corpus.bounds, cfg.block_size, cfg.seed, pairs=corpus.pairs)


if __name__ == "__main__":
    with one_line_errors(), naming_memory("lower micro_batch_size, which keeps the same batches"):
        train(cli.Parser(__doc__, cli.TRAIN_KEYS).settings())
