"""Where a run's numbers go: metrics.jsonl, which is the authority, the terminal and wandb."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from config import Config
from system.errors import UserError
from system.files import write_text

METRICS = "metrics.jsonl"
SHOWN = {
    "train_loss": "loss {:.4f}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "val_loss": "val_loss {:.4f}",
    "val_loss_all": "val_loss_all {:.4f}",
    "val_exact_match": "exact match {:.3f}",
}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Whole lines only: the last may be torn by a crash, or still being written."""
    path = folder / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    found = []
    for number, line in enumerate(lines, 1):
        try:
            found += [json.loads(line)] if line.strip() else []
            if found and not all(found[-1][key] >= 0 for key in ("step", "tokens", "seconds")):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {number} is damaged; mend or delete that line") from None
    return found


def require_wandb_login() -> None:
    import wandb

    online = wandb.setup().settings.mode in ("online", "shared")
    if online and not wandb.login(prompt=False):
        raise UserError(
            "wandb_log=true, with no login: run `wandb login` or set WANDB_MODE=offline"
        )


class Log:
    """Opened at a step, it forgets that step's line and later ones, which will be written again."""

    def __init__(
        self, cfg: Config, run_id: str, step: int, mfu_per_rate: Callable[[int], float] | None
    ) -> None:
        folder, self.max_iters = Path(cfg.out_dir), 0 if cfg.eval_only else cfg.max_iters
        kept = [line for line in read_metrics(folder) if line["step"] < step]
        write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        self.file = (folder / METRICS).open("a", encoding="utf-8")
        self.best = min((line["val_loss"] for line in kept if "val_loss" in line), default=math.inf)
        self.previous = kept[-1] if kept else {"tokens": 0, "seconds": 0.0}
        self.mfu_per_rate = mfu_per_rate
        self.bar = tqdm(
            total=self.max_iters,
            initial=step,
            bar_format="{n_fmt}/{total_fmt} {bar} {remaining} left{postfix}",
            disable=None if self.max_iters else True,
        )
        self.wandb: Any = None
        if cfg.wandb_log:
            import wandb

            with self.surviving_wandb():
                self.wandb = wandb.init(
                    project=cfg.wandb_project,
                    group=cfg.wandb_group or None,
                    name="/".join(folder.parts[-2:]),
                    id=run_id,
                    resume="allow",
                    dir=folder,
                )
                self.wandb.config.update(cfg.stored(), allow_val_change=True)
                # wandb's own counter would drop the steps that are replayed after a crash.
                self.wandb.define_metric("*", step_metric="step")

    def write(self, line: dict[str, Any]) -> None:
        if "train_loss" in line:
            tokens, seconds = (line[key] - self.previous[key] for key in ("tokens", "seconds"))
            line["tokens_per_s"] = tokens / seconds
            if self.mfu_per_rate and (share := self.mfu_per_rate(line["step"])):
                line["mfu"] = tokens / seconds * share
        self.previous = line
        self.file.write(json.dumps(line) + "\n")
        self.file.flush()
        self.best = min(self.best, line.get("val_loss", self.best))

        step, parts = line["step"], [form.format(line[k]) for k, form in SHOWN.items() if k in line]
        self.bar.set_postfix_str(", ".join(parts[:3]), refresh=False)
        self.bar.update(step - self.bar.n)
        if 0 < step < self.max_iters:
            left = line["seconds"] / step * (self.max_iters - step)
            parts.append(f"{tqdm.format_interval(left)} left")
        if self.bar.disable or "val_loss" in line:
            with suppress(OSError):  # as in `say`
                tqdm.write(f"step {step}: {', '.join(parts)}", sys.stderr)
        if self.wandb:
            with self.surviving_wandb():
                self.wandb.log(line)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.bar.close()
        self.file.close()
        if self.wandb:
            with self.surviving_wandb():
                self.wandb.finish()

    @contextmanager
    def surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            tqdm.write(f"wandb failed, and the run goes on without it: {error}", sys.stderr)
            self.wandb = None
