"""A comparison's figures."""

import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter

from attention import picture
from report.arms import Arm
from report.results import LOSS, Comparison, Metric
from report.runs import StoredRun, shared_steps
from report.statistics import Estimate
from system.errors import UserError
from system.values import written

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
COLOURS += ["#882255", "#999933", "#888888"]  # beyond its seven
LINES = ["-", "-", "-", "--", "-.", ":"]  # so that curves which coincide both show
LOOK: Any = {
    "text.parse_math": False,  # a $ in an arm's name is a dollar
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "figure.constrained_layout.use": True,
    "savefig.dpi": 110,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
Style = dict[str, Any]


def style_of(i: int) -> Style:
    return {"color": COLOURS[i % len(COLOURS)], "linestyle": LINES[i % len(LINES)]}


def series(run: StoredRun, key: str, steps: list[int]) -> np.ndarray:
    return np.array([run.evaluations[step].get(key, np.nan) for step in steps])


def curve(axes: Axes, x: Any, seeds: list[np.ndarray], style: Style) -> None:
    """The mean of the seeds, inside their range."""
    y = np.array(seeds)
    axes.plot(x, y.mean(0), marker="o", markersize=3 if len(x) > 1 else 7, linewidth=1.8, **style)
    axes.fill_between(x, y.min(0), y.max(0), color=style["color"], alpha=0.2, linewidth=0)


def gap_by_tokens(run: StoredRun, base: StoredRun, steps: list[int]) -> np.ndarray:
    """At equal tokens, which are equal steps unless the batch sizes differ."""
    tokens, loss = (series(base, key, list(base.evaluations)) for key in ("tokens", LOSS.key))
    theirs = np.interp(series(run, "tokens", steps), tokens, loss, left=np.nan, right=np.nan)
    return series(run, LOSS.key, steps) - theirs


def thumbnail(axes: Axes, arm: Arm, style: Style) -> None:
    """The mask on a whole row, to scale. Rows without loss are grey."""
    recipe, title = arm.runs[0].recipe, arm.name
    if "window" in recipe.settings and "window=" not in title:
        title += f" (W={written(recipe.settings['window'])})"
    axes.set(
        title=textwrap.fill(title, 14, break_long_words=False), xticks=[], yticks=[], box_aspect=1
    )
    axes.spines[:].set(visible=True, linewidth=2, **style)
    with suppress(UserError):  # a rule that has left masks.py gets an empty frame
        if recipe.cfg:
            seen, scored = picture.thumbnail(recipe.cfg, 96)
            ink = np.where(scored[:, None, None], to_rgb(style["color"]), to_rgb("#AAAAAA"))
            axes.imshow(1 - seen[:, :, None] * (1 - ink))


def metric_panels(panels: Any, comparison: Comparison, metric: Metric) -> None:
    by_tokens, by_time, final = panels
    for i, arm in enumerate(comparison.arms):
        if steps := shared_steps(arm.runs):
            values = [series(run, metric.key, steps) for run in arm.runs]
            for axes, key in ((by_tokens, "tokens"), (by_time, "seconds")):
                x = np.mean([series(run, key, steps) for run in arm.runs], axis=0)
                curve(axes, x, values, style_of(i))
        gap, width = difference(comparison, arm, metric)
        final.errorbar(gap, i, xerr=width, marker="o", capsize=4, color=style_of(i)["color"])
    by_tokens.set(title=f"{metric.column} by data", xlabel="training tokens", ylabel=metric.label)
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(title=f"{metric.column} by time", xlabel="training time (s)")
    names = [textwrap.fill(arm.name, 14, break_long_words=False) for arm in comparison.arms]
    final.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    final.set(title="Final difference", xlabel=difference_label(metric))
    final.axvline(0, color="#555555", linewidth=1)


def loss_panels(panels: Any, comparison: Comparison) -> None:
    """When in training and where in the document the arms part."""
    gap, by_position, gap_by_position = panels
    base = comparison.baseline
    buckets = {run: line["val_loss_by_position"] for run, line in comparison.lines.items()}
    losses = {run: np.array(list(bucket.values())) for run, bucket in buckets.items()}
    middles = [1.5 * max(int(start), 4) for start in buckets[base.runs[0]]]  # 0 has no logarithm
    for i, arm in enumerate(comparison.arms):
        pairs = arm.paired_with(base) or [(run, base.runs[0]) for run in arm.runs]
        if steps := shared_steps(arm.runs):
            tokens = np.mean([series(run, "tokens", steps) for run in arm.runs], axis=0)
            curve(gap, tokens, [gap_by_tokens(a, b, steps) for a, b in pairs], style_of(i))
        curve(by_position, middles, [losses[run] for run in arm.runs], style_of(i))
        curve(gap_by_position, middles, [losses[a] - losses[b] for a, b in pairs], style_of(i))
        for window in np.unique(arm.runs[0].recipe.settings.get("window", [])):
            gap_by_position.axvline(window, color=style_of(i)["color"], linestyle=":")
    gap.set(title="Difference by data", xlabel="training tokens", ylabel=difference_label(LOSS))
    gap.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_position.set(title="val_loss by position", ylabel=LOSS.label)
    gap_by_position.set(title="Difference by position", ylabel=difference_label(LOSS))
    for axes in (by_position, gap_by_position):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("position in the document, or in its piece")
        axes.xaxis.set_major_formatter(ScalarFormatter())


def difference(comparison: Comparison, arm: Arm, metric: Metric) -> tuple[float, float]:
    """With half the width of the table's interval."""
    verdict = comparison.verdicts.get((arm, metric))
    return (verdict.difference, verdict.ci95 or np.nan) if verdict else (0, np.nan)


def level(comparison: Comparison, arm: Arm, metric: Metric) -> tuple[float, float]:
    """With half the width of its own 95% interval."""
    values = comparison.values(arm, metric.key)
    width = Estimate.of(values).half_width() if len(values) > 1 else np.nan
    return comparison.mean(arm, metric.key), width


def difference_label(metric: Metric) -> str:
    return f"{metric.column}: {'above' if metric.is_accuracy else 'below'} 0 is better"


@matplotlib.rc_context(LOOK)
def draw_curves(comparison: Comparison, *paths: Path) -> None:
    arms, rows = comparison.arms, len(comparison.metrics) + 1
    figure = Figure(figsize=(13, 1.9 + 3.4 * rows))
    grid = figure.add_gridspec(2, 1, height_ratios=[1.7, 3.4 * rows])
    key, body = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    for i, axes in enumerate(key.subplots(1, len(arms), squeeze=False)[0]):
        thumbnail(axes, arms[i], style_of(i))
    panels = body.subplots(rows, 3)
    for row, metric in zip(panels, comparison.metrics):
        metric_panels(row, comparison, metric)
    loss_panels(panels[-1], comparison)
    several = any(len(arm.runs) > 1 for arm in arms)
    seeds = "Bands span the seeds, and bars are the table's intervals." if several else "One seed."
    caption = f"Differences are from {comparison.baseline.name}. {seeds} Dotted uprights are "
    caption += "windows. Grey mask rows carry no training loss."
    body.supxlabel(caption, fontsize=9, color="#555555")
    for path in paths:
        figure.savefig(path)


@matplotlib.rc_context(LOOK)
def draw_sweep(comparison: Comparison, *paths: Path) -> None:
    figure = Figure(figsize=(11, 4.2 * len(comparison.metrics)))
    panels = figure.subplots(len(comparison.metrics), 2, squeeze=False)
    for (left, right), metric in zip(panels, comparison.metrics):
        sweep_panel(left, comparison, {a: level(comparison, a, metric) for a in comparison.arms})
        gaps = {arm: difference(comparison, arm, metric) for arm in comparison.arms}
        sweep_panel(right, comparison, gaps)
        left.set(title="Mean, with its 95% interval; a star is an arm's best", ylabel=metric.label)
        right.set(title=f"Difference from {comparison.baseline.name}")
        right.set(ylabel=difference_label(metric))
    panels[0, 0].legend()
    for path in paths:
        figure.savefig(path)


def sweep_panel(axes: Axes, comparison: Comparison, ys: dict[Arm, tuple[float, float]]) -> None:
    values = {written(arm.value): arm.value for arm in comparison.arms if arm.swept}
    numeric = all(type(value) in (int, float) for value in values.values())
    places = {text: value if numeric else i for i, (text, value) in enumerate(values.items())}
    for i, (name, points) in enumerate(comparison.points.items()):
        style, best = style_of(i), comparison.best[i]
        style["label"] = f" {name}"  # a legend skips a label that starts with _
        y, width = ys[best]
        if not best.swept:
            axes.axhline(y, **style)
            axes.axhspan(y - width, y + width, color=style["color"], alpha=0.15, linewidth=0)
            continue
        axes.plot(places[written(best.value)], y, "*", markersize=15, color=style["color"])
        line = sorted((places[written(arm.value)], *ys[arm]) for arm in points)
        axes.errorbar(*np.array(line).T, marker="o", capsize=4, **style)
    if 0 < 4 * min(places.values()) <= max(places.values()):
        axes.set_xscale("log")
    axes.minorticks_off()
    axes.set(xlabel=comparison.sweep, xticks=list(places.values()), xticklabels=list(places))
