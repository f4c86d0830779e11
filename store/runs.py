"""A run's folder: the experiment that it holds, its checkpoints, and who may write there."""

import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch.amp import GradScaler
from torch.optim import Optimizer

from config import EXPERIMENT, Config
from data.prepare import Data
from model import GPT
from store import checkpoint, code, identity
from store.checkpoint import Checkpoint, Tally
from store.metrics import METRICS, Log, read_metrics, require_wandb_login
from store.record import BEST, LATEST, RUN_FILE, Record, read_record
from system import engine
from system.errors import UserError, say
from system.files import write_text
from system.machine import Machine

CONFIG = "config.yaml"


class RunFolder:
    """Every rank calls every method, and rank 0 does the writing."""

    def __init__(self, cfg: Config, machine: Machine, data: Data, start: dict[str, Any]) -> None:
        self.cfg, self.machine, self.path = cfg, machine, Path(cfg.out_dir)
        self.record = Record(uuid.uuid4().hex[:16], identity.experiment(cfg, data), start=start)
        self.vocabulary = data.tokenizer.at_hand()
        self.metrics: Log | None = None
        self.best = self.path / BEST
        self.saved_step, self.saved_at, self.has_saved = 0, time.monotonic(), False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder and joins the ranks, unless another run or experiment is there."""
        with ExitStack() as stack:
            if self.machine.rank == 0:
                if self.cfg.wandb_log:
                    require_wandb_login()
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", blocking=False))
                except Timeout:
                    raise UserError(
                        f"{self.path} is in use by a live run; stop it or choose another out_dir"
                    ) from None
                self.take_over_record()
            with self.machine.connected():
                yield

    def take_over_record(self) -> None:
        """Goes on from the folder's record, if that is of this experiment and this code."""
        ours = (self.path / name for name in (CONFIG, METRICS, LATEST, BEST, "source"))
        if not (self.path / RUN_FILE).exists() and any(path.exists() for path in ours):
            raise UserError(f"{self.path} has files that a run would replace; use another out_dir")
        now, start = self.record.experiment, self.record.start
        if not (record := identity.record_to_continue(self.cfg, now)):
            return
        if edits := identity.edits(record, now, self.cfg):
            say(f"{self.path} was made by other code, in {', '.join(edits)}: allowed")
            self.note_allowed(edits)
        if not (self.path / LATEST).exists():
            return  # all of it is worked out again
        if not record.code:
            say(f"{self.path} is of format 1, which cannot tell if the code was edited since")
        if start and record.start and start["weights"] != record.start["weights"]:
            say(f"{self.cfg.init_from} has changed since {self.path} began from it")
        record.allowed_edits += self.record.allowed_edits
        record.experiment |= {key: now[key] for key in ("max_iters", "mask_rules")}
        self.record = record

    def note_allowed(self, edits: list[str]) -> None:
        """Written at once, since a finished run writes nothing else."""
        self.record.allowed_edits.append(edits)
        unchanged = read_record(self.path)
        unchanged.allowed_edits.append(edits)
        unchanged.write(self.path)

    def resume(self, model: GPT, optimizer: Optimizer, scaler: GradScaler) -> Tally | None:
        tally = None
        if (self.path / LATEST).exists():
            saved = Checkpoint(self.path / LATEST)
            self.require_own(saved)
            checkpoint.load_weights(model, saved.part("model"), saved.path)
            engine.restore_state(model, optimizer, scaler, saved.optimizer())
            tally = saved.tally
            if saved.cfg.max_iters < self.cfg.max_iters:  # an extension counts once it is saved
                self.best = self.path / f"{BEST}.extended"
                if not self.machine.rank:
                    self.best.unlink(missing_ok=True)
        self.saved_step = step = tally.step if tally else 0
        if self.machine.highest(step, -step) != [step, -step]:
            raise UserError(f"the ranks see different checkpoints: all must share {self.path}")
        return tally

    def require_own(self, saved: Checkpoint) -> None:
        record = read_record(self.path)
        differs = identity.differences(saved.record, record.settings()).keys() - {"max_iters"}
        if saved.record.id not in ("", record.id) or differs:  # format 1 has no id
            raise UserError(f"{saved.path} is another run's; put this run's own back")
        if saved.cfg.max_iters > self.cfg.max_iters:
            raise UserError(f"{self.path} was extended; pass --max_iters={saved.cfg.max_iters}")

    def mend_log(self, tally: Tally) -> None:
        """A finished run's last line is in its checkpoint too, should the log's be torn."""
        last = read_metrics(self.path)[-1:]
        if not self.machine.rank and not (last and last[0].items() >= tally.totals().items()):
            with closing(Log(replace(self.cfg, wandb_log=False), "", tally.step, None)) as log:
                log.write(tally.totals() | tally.line)

    def describe(self) -> None:
        self.record.write(self.path)
        settings = self.cfg.stored("data", *EXPERIMENT, "run")
        del settings["allow_edits"]  # to be asked for each time
        write_text(self.path / CONFIG, yaml.safe_dump(settings, sort_keys=False))

    @contextmanager
    def logging(
        self, step: int, summary: dict[str, Any], mfu_per_rate: Callable[[int], float] | None = None
    ) -> Iterator[None]:
        """Says and records what the run is, and keeps its log open."""
        if self.machine.rank:
            yield
            return
        for label, text in (summary | ({"resuming": f"from step {step}"} if step else {})).items():
            say(f"{label + ':':12}{text}")
        if not (self.path / RUN_FILE).exists():
            self.record.write(self.path)  # first, so that whatever follows is known to be ours
        code.keep_copy(self.path, self.record, self.cfg, step)
        self.record.dtypes = sorted({*self.record.dtypes, self.machine.dtype_name})
        if not step:  # else at the next save, so that an extension that fails changes nothing
            self.describe()
        with closing(Log(self.cfg, self.record.id, step, mfu_per_rate)) as self.metrics:
            if step and (self.path / BEST).exists():  # it counts even if the log has lost its line
                with suppress(UserError):
                    if (kept := Checkpoint(self.path / BEST).tally).step < step:
                        self.metrics.best = min(self.metrics.best, kept.line["val_loss"])
            yield

    def log(self, line: dict[str, Any]) -> None:
        if self.metrics:
            self.metrics.write(line)

    def save_due(self, tally: Tally) -> bool:
        steps, minutes = self.cfg.checkpoint_interval, self.cfg.checkpoint_minutes
        by_step = steps > 0 and tally.step % steps == 0
        by_time = 0 < 60 * minutes < time.monotonic() - self.saved_at
        return tally.step > self.saved_step and (by_step or by_time)

    def save(self, model: GPT, optimizer: Optimizer, scaler: GradScaler, tally: Tally) -> None:
        state = engine.saved_state(model, optimizer, scaler)
        if self.metrics:
            self.metrics.sync()  # no checkpoint may be ahead of the log
            checkpoint.save(self.path / LATEST, model, self.record, tally, state, self.vocabulary)
            if not self.has_saved:
                self.record.saved = self.has_saved = True
                self.describe()
                if self.best.exists():
                    self.best.replace(self.path / BEST)
                self.best = self.path / BEST
        self.saved_step, self.saved_at = tally.step, time.monotonic()

    def keep_if_best(self, model: GPT, tally: Tally) -> None:
        if self.metrics and tally.line.get("val_loss", math.inf) < self.metrics.best:
            checkpoint.save(self.best, model, self.record, tally, None, self.vocabulary)
