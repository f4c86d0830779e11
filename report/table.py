"""A comparison in words and numbers: the table, its notes and the CSV files."""

import csv
from dataclasses import asdict
from pathlib import Path
from typing import Any

from report.arms import Arm
from report.results import LOSS, METRICS, Comparison
from system.values import written

Row = dict[str, Any]
FORMATS = {"arm": "{}", "seeds": "{}", "step": "{}"}
for metric in METRICS:
    FORMATS[metric.column] = "{:.4f}"
    FORMATS[metric.prefix + "difference"] = "{:+.4f}"
    FORMATS[metric.prefix + "ci95"] = "+/-{:.4f}"
    FORMATS[metric.prefix + "verdict"] = "{}"
FORMATS |= {"val_loss_all": "{:.4f}", "bits_per_byte": "{:.4f}", "targets": "{:,.0f}"}
FORMATS |= {"tokens_per_s": "{:,.0f}", "seconds": "{:,.1f}"}


def spelled(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={written(value)}" for key, value in settings.items())


def result(comparison: Comparison, arm: Arm) -> Row:
    row: Row = {"arm": arm.name, "seeds": len(arm.runs), "step": comparison.values(arm, "step")[0]}
    for metric in comparison.metrics:
        row[metric.column] = comparison.mean(arm, metric.key)
        verdict = comparison.verdicts.get((arm, metric))
        for key in ("difference", "ci95", "verdict"):
            row[metric.prefix + key] = asdict(verdict)[key] if verdict else None
    for key in ("val_loss_all", "targets", "tokens", "seconds"):
        row[key] = comparison.mean(arm, key)
    has_bytes = None not in comparison.values(arm, "val_bpb")
    row["bits_per_byte"] = comparison.mean(arm, "val_bpb") if has_bytes else None
    row["tokens_per_s"] = row["tokens"] / row["seconds"] if row["seconds"] else None
    row["settings"] = spelled(arm.differences(comparison.baseline))
    if comparison.sweep:
        row["best"] = arm in comparison.best
    return row


def results(comparison: Comparison) -> list[Row]:
    """A row for each arm, which ends with its value of each setting that differs."""
    base, rows = comparison.baseline, []
    differing = [comparison.sweep] if comparison.sweep else []
    for arm in comparison.arms:
        differing += [*arm.differences(base), *base.differences(arm)]
    for arm in comparison.arms:
        row, recipe = result(comparison, arm), arm.runs[0].recipe
        own = recipe.settings | recipe.facts | {"start.weights": recipe.weights}
        own["code"] = arm.differences(base).get("code")
        if arm.swept:
            own[comparison.sweep] = arm.value
        for key in dict.fromkeys(differing):
            row[f"setting.{key}" if key in row else key] = own.get(key)
        rows.append(row)
    return rows


def curves(comparison: Comparison) -> list[Row]:
    """A row for each evaluation of each run."""
    columns = {key: key for key in ("step", "tokens", "seconds", "train_loss", "val_loss_all")}
    columns |= {metric.column: metric.key for metric in comparison.metrics}
    return [
        {"arm": arm.name, "seed": seed} | {column: line.get(key) for column, key in columns.items()}
        for arm in comparison.arms
        for seed, run in arm.by_seed().items()
        for line in run.evaluations.values()
    ]


def notes(comparison: Comparison) -> list[str]:
    base, said = comparison.baseline, []
    said.append("val_loss is in nats per token, on the same targets for every arm.")
    if comparison.runs[0].stored["lookahead_scoring"]:
        said.append("It is that of version 0.1, which favours arms that train on suffixes.")
    if comparison.unfinished:
        step = comparison.values(base, "step")[0]
        said.append(f"Unfinished: {', '.join(comparison.unfinished)}. All are read at step {step}.")
    for arm in (arm for arm in comparison.arms if arm is not base):
        changed = spelled(arm.differences(base)) or "nothing that decides its numbers"
        said.append(f"{arm.name} differs from {base.name} in: {changed}")
        if 1 < (shared := len(arm.paired_with(base))) < max(len(arm.runs), len(base.runs)):
            said.append(f"Its difference is over the {shared} seeds that they share.")
    for arm in (arm for arm in comparison.best if arm.swept):
        loss = comparison.mean(arm, LOSS.key)
        said.append(f"{arm.swept} is best at {spelled({comparison.sweep: arm.value})}: {loss:.4f}")
    for run in (run for run in comparison.runs if run.edits()):
        said.append(f"{run.folder} was resumed under edited code, in {', '.join(run.edits())}.")
    if unknown := [str(run.folder) for run in comparison.runs if not run.code_is_known()]:
        said.append(f"Begun in format 1, so their code and dtype are unknown: {', '.join(unknown)}")
    if any(verdict.ci95 is None for verdict in comparison.verdicts.values()):
        said.append(
            "One trained seed cannot tell a difference from noise: train --seeds=3 or more."
        )
    return said


def table(rows: list[Row]) -> str:
    """Columns that no arm fills are left out."""
    columns = []
    for key, form in FORMATS.items():
        cells = ["" if row.get(key) is None else form.format(row[key]) for row in rows]
        if any(cells):
            width = max(map(len, [key, *cells]))
            align = "<" if key.endswith(("arm", "verdict")) else ">"
            columns.append([f"{cell:{align}{width}}" for cell in [key, *cells]])
    return "\n".join("  ".join(row) for row in zip(*columns))


def write_csv(rows: list[Row], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(cell, row.values()) for row in rows)


def cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list | tuple):
        value = written(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
