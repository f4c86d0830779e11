"""A comparison's table: each arm's result, and how sure its difference from the first arm is."""

import csv
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from report.arms import Arm, shared_steps
from system.errors import UserError

Result = dict[str, Any]
FORMATS = {
    "arm": "{}",
    "seeds": "{}",
    "step": "{}",
    "val_loss": "{:.4f}",
    "difference": "{:+.4f}",
    "ci95": "+/-{:.4f}",
    "verdict": "{}",
    "val_loss_all": "{:.4f}",
    "bits_per_byte": "{:.4f}",
    "targets": "{:,.0f}",
    "tokens_per_s": "{:,.0f}",
    "seconds": "{:,.1f}",
}


def interval(differences: list[float]) -> float:
    """Half the width of Student's 95% interval for the mean of paired differences."""
    n = len(differences)
    return float(stdtrit(n - 1, 0.975) * stdev(differences) / n**0.5)


def summarise(arms: list[Arm]) -> tuple[list[Result], list[str]]:
    """A result for each arm, and notes on how to read them."""
    first, runs = arms[0], [run for arm in arms for run in arm.runs]
    for run in runs:
        if run.targets != runs[0].targets:
            raise UserError(
                f"{run.folder} and {runs[0].folder} were scored on different targets "
                f"({run.targets}, {runs[0].targets}), so their losses cannot be compared; "
                "they need the same validation data, tokenizer, block_size and eval_tokens"
            )
    notes = ["val_loss is in nats per token, on the same targets for every arm."]
    lines = {run: run.evaluations[run.step] for run in runs}
    if unfinished := [str(run.folder) for run in runs if not run.finished]:
        if not (steps := shared_steps(runs)):
            raise UserError(
                f"{unfinished[0]} is unfinished and shares no evaluated step with the rest"
            )
        lines = {run: run.evaluations[steps[-1]] for run in runs}
        notes.append(f"Unfinished: {', '.join(unfinished)}. All runs are read at step {steps[-1]}.")

    results: list[Result] = []
    for arm in arms:
        own = [lines[run] for run in arm.runs]
        mean = {key: fmean(line[key] for line in own) for key in ("val_loss", "val_loss_all")}
        mean |= {key: fmean(line[key] for line in own) for key in ("targets", "tokens", "seconds")}
        result: Result = dict.fromkeys(FORMATS) | mean
        result |= {"arm": arm.name, "seeds": len(own), "step": own[0]["step"]}
        if all("val_bpb" in line for line in own):
            result["bits_per_byte"] = fmean(line["val_bpb"] for line in own)
        if mean["seconds"]:
            result["tokens_per_s"] = mean["tokens"] / mean["seconds"]
        changed = " ".join(f"{key}={value}" for key, value in arm.differences(first).items())
        result["settings"] = changed
        if arm is not first:
            pairs = [lines[a]["val_loss"] - lines[b]["val_loss"] for a, b in arm.paired_with(first)]
            result |= judge(pairs or [mean["val_loss"] - results[0]["val_loss"]])
            notes.append(f"{arm.name} differs from {first.name} in: {changed or 'nothing'}")
        results.append(result)
    if any(result["verdict"] == "no claim" for result in results):
        notes.append("One seed cannot tell a difference from noise: run --seeds=3 or more.")
    return results, notes


def judge(differences: list[float]) -> Result:
    mean = fmean(differences)
    if len(differences) < 2:
        return {"difference": mean, "verdict": "no claim"}
    half = interval(differences)
    verdict = "within noise" if abs(mean) <= half + 1e-6 else "better" if mean < 0 else "worse"
    return {"difference": mean, "ci95": half, "verdict": verdict}


def table(results: list[Result]) -> str:
    """Columns that no arm fills are left out."""
    columns = []
    for key, form in FORMATS.items():
        cells = ["" if result[key] is None else form.format(result[key]) for result in results]
        if any(cells):
            width, align = max(map(len, [key, *cells])), "<" if key in ("arm", "verdict") else ">"
            columns.append([f"{cell:{align}{width}}" for cell in [key, *cells]])
    return "\n".join("  ".join(row) for row in zip(*columns))


def write_csv(results: list[Result], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(results[0]))
        writer.writeheader()
        for result in results:
            # A spreadsheet would run a name that starts like a formula.
            formula = result["arm"].lstrip().startswith(("=", "+", "-", "@"))
            writer.writerow(result | {"arm": f"'{result['arm']}" if formula else result["arm"]})
