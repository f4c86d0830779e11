"""A run's folder: the experiment that it holds, its checkpoints, and who may write there."""

import hashlib
import json
import math
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from attention import facts
from attention.rule import Mask
from config import Config
from model import GPT
from store import checkpoint
from store.checkpoint import BEST, LATEST, Checkpoint, Progress
from store.metrics import METRICS, Log, require_wandb_login
from system import engine
from system.errors import UserError
from system.files import write_text
from system.machine import Machine

RECORD, CONFIG = "run.json", "config.yaml"


def slug(text: str) -> str:
    return re.sub(r"[^\w.=]+", "-", text).strip("-.")[:120]


def read_record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise UserError(f"{folder} is not a run's folder: it has no readable {RECORD}") from None


class RunFolder:
    """Every rank calls every method, and rank 0 does the writing."""

    def __init__(self, cfg: Config, machine: Machine, masks: list[Mask], data: str, targets: str):
        # All that decides the run's numbers. Data and mask rules count by their fingerprints.
        self.rules = facts.fingerprint(masks, cfg.block_size)
        self.experiment: dict[str, Any] = cfg.group("mask", "model", "train") | {
            "tokenizer": cfg.tokenizer,
            "mask_rules": self.rules,
            "data_content": data,
            "validation_targets": targets,
            "extended_from": [],  # earlier values of max_iters: the rate followed their schedules
        }
        digest = hashlib.sha256(json.dumps(self.experiment).encode()).hexdigest()
        self.path = Path(cfg.out_dir or f"out/{slug(cfg.mask)}-{digest[:8]}")
        self.cfg, self.machine = replace(cfg, out_dir=str(self.path)), machine
        self.metrics: Log | None = None
        self.saved_step, self.saved_at = 0, time.monotonic()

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
                if any((self.path / f).exists() for f in (RECORD, CONFIG, METRICS, LATEST, BEST)):
                    self.require_same_experiment()
            with self.machine.connected():
                yield

    def require_same_experiment(self) -> None:
        if not (self.path / RECORD).exists():
            raise UserError(f"{self.path} has files that a run would replace; use another out_dir")
        before = read_record(self.path)["experiment"]
        self.experiment["extended_from"] = before.pop("extended_from")
        if before["max_iters"] < self.cfg.max_iters:
            self.experiment["extended_from"].append(before.pop("max_iters"))
        differences = "; ".join(
            f"{key} is {was} there and {self.experiment[key]} here"
            for key, was in before.items()
            if was != self.experiment[key]
        )
        if differences:
            raise UserError(
                f"{self.path} holds another experiment ({differences}); choose another out_dir"
            )

    def resume(self, model: GPT, optimizer: Optimizer, scaler: GradScaler) -> Progress:
        progress = Progress()
        if (self.path / LATEST).exists():
            saved = Checkpoint(self.path / LATEST)
            model.load_state_dict(saved.part("model"))
            engine.restore_state(model, optimizer, scaler, saved.optimizer())
            progress = saved.progress
        self.saved_step = step = progress.step
        if self.machine.highest(step, -step) != [step, -step]:
            raise UserError(f"the ranks see different checkpoints: all must share {self.path}")
        return progress

    @contextmanager
    def logging(
        self, step: int, summary: dict[str, Any], mfu_per_rate: float = 0
    ) -> Iterator[None]:
        """Says and records what the run is, and keeps its log open."""
        if self.machine.rank:
            yield
            return
        for label, text in (summary | ({"resuming": f"from step {step}"} if step else {})).items():
            self.machine.say(f"{label + ':':12}{text}")
        known = (self.path / RECORD).exists()
        run_id = read_record(self.path)["id"] if known else uuid.uuid4().hex[:16]
        record = {"id": run_id, "experiment": self.experiment}
        write_text(self.path / RECORD, json.dumps(record, indent=1))
        settings = self.cfg.group("data", "mask", "model", "train", "run")
        write_text(self.path / CONFIG, yaml.safe_dump(settings, sort_keys=False))
        with closing(Log(self.cfg, run_id, step, mfu_per_rate)) as self.metrics:
            yield

    def log(self, line: dict[str, Any]) -> None:
        if self.metrics:
            self.metrics.write(line)

    def save_due(self, progress: Progress) -> bool:
        steps, minutes = self.cfg.checkpoint_interval, self.cfg.checkpoint_minutes
        by_step = steps > 0 and progress.step % steps == 0
        by_time = 0 < 60 * minutes < time.monotonic() - self.saved_at
        return progress.step > self.saved_step and (by_step or by_time)

    def save(
        self, model: GPT, optimizer: Optimizer, scaler: GradScaler, progress: Progress
    ) -> None:
        state = engine.saved_state(model, optimizer, scaler)
        if self.metrics:
            self.metrics.sync()  # no checkpoint may be ahead of the log
            self.write(LATEST, progress, model=model.state_dict(), optimizer=state)
        self.saved_step, self.saved_at = progress.step, time.monotonic()

    def keep_if_best(self, model: GPT, progress: Progress) -> None:
        if self.metrics and progress.line.get("val_loss", math.inf) < self.metrics.best:
            self.write(BEST, progress, model=model.state_dict())

    def write(self, name: str, progress: Progress, **parts: dict[str, Tensor]) -> None:
        checkpoint.save(self.path / name, self.cfg, self.rules, progress, **parts)
