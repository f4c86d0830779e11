"""Runs on disk, read back and grouped into arms: runs that differ only in their seed."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from store.metrics import read_metrics
from store.record import RUN_FILE, read_record
from system.errors import UserError


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings: dict[str, Any] = read_record(folder).settings()
        self.seed: int = self.settings.pop("seed")
        self.targets: str = self.settings.pop("validation_targets")
        self.evaluations = {
            line["step"]: line for line in read_metrics(folder) if "val_loss" in line
        }
        self.step = max(self.evaluations, default=-1)
        self.finished = self.settings["eval_only"] or self.step >= self.settings["max_iters"]


@dataclass
class Arm:
    name: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def paired_with(self, other: "Arm") -> list[tuple[Run, Run]]:
        return [(a, b) for a in self.runs for b in other.runs if a.seed == b.seed]

    def differences(self, other: "Arm") -> dict[str, Any]:
        changed = {k: v for k, v in self.settings.items() if v != other.settings.get(k, v)}
        if changed.keys() & {"mask", "window"}:
            changed.pop("mask_rules", None)  # it goes without saying
        return changed


def shared_steps(runs: list[Run]) -> list[int]:
    return sorted(set.intersection(*(set(run.evaluations) for run in runs)))


def find_arms(folders: list[Path]) -> list[Arm]:
    """Each folder is a run, or has runs below it as a comparison's does."""
    arms: list[Arm] = []
    for top in folders:
        found = sorted(record.parent for record in top.rglob(RUN_FILE))
        for run in map(Run, found if found and top not in found else [top]):
            if not run.evaluations:
                print(f"{run.folder} has no evaluation yet, and is left out", file=sys.stderr)
                continue
            for arm in arms:
                if arm.settings == run.settings and run.seed not in (r.seed for r in arm.runs):
                    arm.runs.append(run)
                    break
            else:
                path = run.folder.resolve()
                name = path.parent.name if path.name == f"seed{run.seed}" else path.name
                taken = name in (arm.name for arm in arms)
                arms.append(Arm(str(run.folder) if taken else name, [run]))
    if not arms:
        raise UserError("none of these runs has been evaluated yet; wait for its eval_interval")
    return arms
