"""Runs grouped into arms: runs that differ only in a seed that they were trained with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report.runs import StoredRun
from store.record import RUN_FILE
from system.errors import UserError, say


@dataclass(eq=False)
class Arm:
    name: str
    runs: list[StoredRun]
    swept: str = ""  # in a sweep: the arm that this is a point of,
    value: Any = None  # and the key's value there

    def by_seed(self) -> dict[int, StoredRun]:
        """By the first seed in which they differ, since what follows it is not independent."""
        for seeds in zip(*(run.recipe.seeds for run in self.runs)):
            if len(set(seeds)) > 1:
                return dict(zip(seeds, self.runs))
        run = self.runs[0]
        return {(run.recipe.seeds or [run.stored["seed"]])[-1]: run}

    def paired_with(self, other: "Arm") -> list[tuple[StoredRun, StoredRun]]:
        theirs = other.by_seed()
        return [(run, theirs[seed]) for seed, run in self.by_seed().items() if seed in theirs]

    def is_made_like(self, run: StoredRun) -> bool:
        new, own = run.recipe, [member.recipe for member in self.runs]
        return not any(new.differences(recipe) or recipe.differences(new) for recipe in own)

    def differences(self, other: "Arm") -> dict[str, Any]:
        """Over all runs, since some may not know their code."""
        pairs = self.paired_with(other) or [(self.runs[0], other.runs[0])]
        changed: dict[str, Any] = {}
        for a, b in pairs:
            changed = a.recipe.differences(b.recipe) | changed
        return changed


def add_run(arms: list[Arm], run: StoredRun, name: str) -> None:
    """As another seed of one of the arms, or else as a new arm."""
    for arm in (arm for arm in arms if arm.is_made_like(run)):
        if len(Arm(name, [*arm.runs, run]).by_seed()) > len(arm.runs):
            return arm.runs.append(run)
        if run.stored["eval_only"]:
            return say(f"{run.folder} scores the weights of {arm.name} again, and is left out")
    taken = name in (arm.name for arm in arms)
    arms.append(Arm(str(run.folder) if taken else name, [run]))


def find_arms(folders: list[Path]) -> list[Arm]:
    """Each folder is a run, or has runs below it as a comparison's does."""
    arms: list[Arm] = []
    for top in folders:
        found = sorted(record.parent for record in top.rglob(RUN_FILE))
        for run in map(StoredRun, found if found and top not in found else [top]):
            path = run.folder.resolve()
            name = path.parent.name if path.name == f"seed{run.stored['seed']}" else path.name
            if run.evaluations:
                add_run(arms, run, name)
            else:
                say(f"{run.folder} has no evaluation yet, and is left out")
    if not arms:
        raise UserError("none of these runs has been evaluated yet; wait for its eval_interval")
    return arms


def require_same_targets(arms: list[Arm], rescoring: str) -> None:
    """`rescoring` is the command that scores these runs again."""
    first, *others = (run for arm in arms for run in arm.runs)
    for run in others:
        if run.stored["lookahead_scoring"] != first.stored["lookahead_scoring"]:
            old, new = (run, first) if run.stored["lookahead_scoring"] else (first, run)
            raise UserError(
                f"{old.folder} has the biased val_loss of version 0.1 (lookahead_scoring) and "
                f"{new.folder} has not; score them alike with: {rescoring}"
            )
        if run.stored["validation_targets"] != first.stored["validation_targets"]:
            raise UserError(
                f"{run.folder} and {first.folder} were scored on different targets, so their "
                "losses cannot be compared; give them the same validation data, tokenizer, "
                f"block_size and eval_tokens, as flags to: {rescoring}"
            )
