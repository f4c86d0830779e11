"""Each arm's result, and how sure its difference from the baseline is."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from report.arms import Arm
from report.runs import shared_steps
from report.statistics import ROUNDING, Estimate, holm, one_example
from system.errors import UserError


class Metric(NamedTuple):
    key: str  # in metrics.jsonl
    column: str
    prefix: str  # of the columns of its difference, interval and verdict
    label: str
    is_accuracy: bool = False  # a share of the examples, so higher is better


LOSS = Metric("val_loss", "val_loss", "", "val_loss (nats per token)")
METRICS = [LOSS, Metric("val_exact_match", "exact_match", "exact_match_", "exact match", True)]


@dataclass
class Verdict:
    difference: float
    ci95: float | None = None
    verdict: str = "no claim"


class Comparison:
    """`sweep` is the key that was swept, if any. The baseline is the first arm, at its best."""

    def __init__(self, arms: list[Arm], sweep: str = "") -> None:
        self.arms, self.sweep = arms, sweep
        self.runs = [run for arm in arms for run in arm.runs]
        self.unfinished = [str(run.folder) for run in self.runs if not run.finished]
        steps = shared_steps(self.runs)
        if self.unfinished and not steps:
            raise UserError(
                f"{self.unfinished[0]} is unfinished and shares no evaluated step with the rest; "
                "finish it or leave it out"
            )
        self.lines = {r: r.evaluations[steps[-1] if self.unfinished else r.step] for r in self.runs}
        self.metrics = [m for m in METRICS if all(m.key in line for line in self.lines.values())]
        self.points: dict[str, list[Arm]] = {}
        for arm in arms:
            self.points.setdefault(arm.swept or arm.name, []).append(arm)
        self.best = [min(points, key=self.mean) for points in self.points.values()]
        self.baseline = self.best[0]
        self.verdicts = self.judge()

    def values(self, arm: Arm, key: str) -> list[Any]:
        return [self.lines[run].get(key) for run in arm.runs]

    def mean(self, arm: Arm, key: str = LOSS.key) -> float:
        return fmean(self.values(arm, key))

    def judge(self) -> dict[tuple[Arm, Metric], Verdict]:
        """The results chose the baseline, so every point that might have been it is tested."""
        candidates = next(iter(self.points.values()))
        candidates = sorted(candidates, key=lambda arm: arm is not self.baseline)
        others = [arm for arm in self.arms if arm not in candidates]
        verdicts, family = {}, {}
        for metric in self.metrics:
            for i, base in enumerate(candidates):
                for arm in candidates[i + 1 :] + others:
                    gaps = self.gaps(arm, base, metric.key)
                    if len(gaps) > 1:
                        family[arm, base, metric] = Estimate.of(gaps, self.least_spread(metric))
                    if base is self.baseline:
                        unpaired = self.mean(arm, metric.key) - self.mean(base, metric.key)
                        verdicts[arm, metric] = Verdict(fmean(gaps) if gaps else unpaired)
        for (arm, base, metric), width in zip(family, holm(list(family.values()))):
            if base is self.baseline:
                gap = verdicts[arm, metric].difference
                direction = "better" if (gap > 0) == metric.is_accuracy else "worse"
                word = direction if abs(gap) > width else "within noise"
                width = min(width, 1 + abs(gap)) if metric.is_accuracy else width  # all there is
                verdicts[arm, metric] = Verdict(gap, width, word)
        return verdicts

    def gaps(self, arm: Arm, base: Arm, key: str) -> list[float]:
        return [self.lines[a][key] - self.lines[b][key] for a, b in arm.paired_with(base)]

    def least_spread(self, metric: Metric) -> float:
        """Seeds can agree on a count by chance, which must not pass for certainty."""
        if not metric.is_accuracy:
            return ROUNDING
        lines = [line for run in self.runs for line in run.evaluations.values()]
        step = one_example([line.get(metric.key, 0) for line in lines])
        return max(ROUNDING, step / 2)
