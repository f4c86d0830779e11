"""A run read back from its folder: what made it, and what it scored."""

from pathlib import Path
from typing import Any

from config import SETTINGS, Config, keys
from store import code, identity
from store.metrics import read_metrics
from store.record import Record, read_record
from system.errors import UserError


class Recipe:
    """What a record says of how a run was made, and of the run that it started from."""

    def __init__(self, record: Record) -> None:
        self.stored = stored = record.settings()
        try:
            self.cfg: Config | None = Config.restored(stored)
            unused = stored.keys() - identity.effective(self.cfg).keys()
        except UserError:  # it has a value or a rule that today's code lacks
            self.cfg, unused = None, stored.keys() - SETTINGS.keys()
        # What is unused and no setting is a fingerprint, or has been removed and may have mattered.
        self.removed = unused - SETTINGS.keys()
        left_out = (unused & SETTINGS.keys()) | {"seed", "validation_targets"}
        self.settings = {key: value for key, value in stored.items() if key not in left_out}
        self.settings["mask_rules"] = stored["mask_rules"][:16]  # all that format 1 kept
        self.code = code_history(record)
        # These are compared only between runs that both know them.
        self.facts: dict[str, Any] = {"dtype": record.dtypes} if record.dtypes else {}
        # A seed for each time that the weights were trained. Scoring draws nothing.
        only_scores = stored["eval_only"] or (stored["init_from"] and not stored["max_iters"])
        self.seeds: list[int] = [] if only_scores else [stored["seed"]]
        self.weights = record.start.get("weights")
        self.parent = Recipe(Record(**record.start["record"])) if "record" in record.start else None
        if self.parent:
            is_best = Path(stored["init_from"]).stem == "best"  # each seed's is at its own step
            inherited = self.parent.settings | self.parent.facts
            inherited["step"] = "best" if is_best else record.start["step"]
            inherited.pop("init_from", None)
            self.facts |= {f"start.{key}": value for key, value in inherited.items()}
            self.code |= {f"start.{file}": past for file, past in self.parent.code.items()}
            self.seeds = self.parent.seeds + self.seeds

    def differences(self, other: "Recipe") -> dict[str, Any]:
        """How this run was made otherwise, seeds apart."""
        changed = {k: v for k, v in self.settings.items() if other.settings.get(k) != v}
        changed |= dict.fromkeys(sorted(other.removed - self.stored.keys()), "(absent)")
        changed |= {k: v for k, v in self.facts.items() if other.facts.get(k, v) != v}
        resized = self.stored["window"] != other.settings.get("window", self.stored["window"])
        if resized and "mask" not in changed:
            changed["window"] = self.stored["window"]  # even if so wide that it has no effect
        if files := code.changed(other.code, self.code):
            changed["code"] = files
        same_source = bool(self.weights and other.weights)
        if self.parent and other.parent:
            changed.pop("init_from", None)  # the start.* facts say more than a path
            explained = any(key.startswith("start.") for key in changed)
            same_source = self.parent.seeds == other.parent.seeds and not explained
        if same_source and self.weights != other.weights:
            changed["start.weights"] = self.weights
        for prefix in ("", "start."):
            if any(prefix + key in changed for key in (*keys("mask"), "block_size")):
                changed.pop(prefix + "mask_rules", None)  # it goes without saying
        return changed


def code_history(record: Record) -> dict[str, str]:
    """Each file's first digest, followed by the step and the digest of each edit."""
    history = dict(record.code[0]["files"]) if record.code else {}
    for before, now in zip(record.code, record.code[1:]):
        for file in code.changed(before["files"], now["files"]):
            history[file] = f"{history.get(file)} {now['step']} {now['files'].get(file)}"
    return history


class StoredRun:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read_record(folder)
        self.recipe = Recipe(self.record)
        self.stored = self.recipe.stored
        # Later lines are of an extension that failed before it was saved.
        kept = (line for line in read_metrics(folder) if line["step"] <= self.stored["max_iters"])
        self.evaluations = {line["step"]: line for line in kept if "val_loss" in line}
        self.step = max(self.evaluations, default=-1)
        self.finished = self.stored["eval_only"] or self.step >= self.stored["max_iters"]

    def edits(self) -> list[str]:
        """The files that were edited between one part of its training and the next."""
        last = self.record.code[-1]["files"] if self.record.code else {}
        return code.changed(last, code_history(self.record))

    def code_is_known(self) -> bool:
        return bool(self.record.code) and self.record.code[0]["step"] == 0


def shared_steps(runs: list[StoredRun]) -> list[int]:
    return sorted(set.intersection(*(set(run.evaluations) for run in runs)))
