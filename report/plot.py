"""A comparison's figure."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter

from attention.rule import Mask
from data.layout import Layout
from masks import MASKS
from report.arms import Arm, Run, shared_steps

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
LINES = ["-", "-", "-", "--", "-.", ":"]  # so that curves which coincide both show


def series(runs: list[Run], key: str, steps: list[int]) -> np.ndarray:
    """(seeds, steps)"""
    return np.array([[run.evaluations[step][key] for step in steps] for run in runs])


def curve(axes: Axes, x: np.ndarray, y: np.ndarray, style: dict[str, Any]) -> None:
    """The mean of (seeds, points), inside the range of the seeds."""
    axes.plot(x, y.mean(0), marker="o", markersize=3 if len(x) > 1 else 7, linewidth=1.5, **style)
    axes.fill_between(x, y.min(0), y.max(0), color=style["color"], alpha=0.2, linewidth=0)


def difference(run: Run, base: Run, steps: list[int]) -> np.ndarray:
    """At equal tokens, which are equal steps unless the batch sizes differ."""
    tokens, loss = (series([run], key, steps)[0] for key in ("tokens", "val_loss"))
    known, base_loss = (
        series([base], key, list(base.evaluations))[0] for key in ("tokens", "val_loss")
    )
    return loss - np.interp(tokens, known, base_loss, left=np.nan, right=np.nan)


def thumbnail(settings: dict[str, Any], colour: str) -> np.ndarray:
    """The mask on two documents, averaged over the layers. Rows without loss are grey."""
    names = [name.strip() for name in settings["mask"].split(",")]
    lengths, prefixes = (
        ([2, 4, 6, 8], [1, 3, 5, 7]) if "every_prefix" in names else ([13, 7], [7, 3])
    )
    layout = Layout.of(torch.tensor(lengths), torch.tensor(prefixes), 20)
    masks = [Mask(name, 4, settings["document_mask"]) for name in names if name in MASKS]
    seen = sum((mask.dense(layout)[0].numpy() for mask in masks), np.zeros((20, 20))) / len(names)
    suffix_only = settings["suffix_loss"] or any(mask.has_prefix for mask in masks)
    unscored = suffix_only & (layout.position < layout.prefix - 1)[0].numpy()
    ink = np.where(unscored[:, None, None], to_rgb("#AAAAAA"), to_rgb(colour))
    return 1 - seen[:, :, None] * (1 - ink)


def draw(arms: list[Arm], path: Path) -> None:
    figure = Figure(figsize=(11, 8.6), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=[1, 5.2])
    key, body = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    thumbnails = key.subplots(1, len(arms), squeeze=False)[0]
    (by_tokens, by_time), (gap, by_position) = body.subplots(2, 2)
    for i, (arm, icon) in enumerate(zip(arms, thumbnails)):
        colour = COLOURS[i % len(COLOURS)]
        style = {"color": colour, "linestyle": LINES[i % len(LINES)]}
        icon.imshow(thumbnail(arm.settings, colour))
        icon.set_title(textwrap.fill(arm.name, 20), fontsize=11, parse_math=False)
        icon.set(xticks=[], yticks=[])
        icon.spines[:].set(linewidth=2, **style)

        steps = shared_steps(arm.runs)
        if not steps:
            continue
        loss, tokens = series(arm.runs, "val_loss", steps), series(arm.runs, "tokens", steps)
        curve(by_tokens, tokens.mean(0), loss, style)
        curve(by_time, series(arm.runs, "seconds", steps).mean(0), loss, style)
        pairs = arm.paired_with(arms[0]) or [(run, arms[0].runs[0]) for run in arm.runs]
        curve(gap, tokens.mean(0), np.array([difference(a, b, steps) for a, b in pairs]), style)
        buckets = [run.evaluations[steps[-1]]["val_loss_by_position"] for run in arm.runs]
        starts = np.array([max(int(start), 4) for start in buckets[0]])  # 0 has no logarithm
        curve(by_position, starts * 1.5, np.array([list(b.values()) for b in buckets]), style)

    loss_label = "val_loss (nats per token)"
    by_tokens.set(title="Loss against data", xlabel="training tokens", ylabel=loss_label)
    by_time.set(title="Loss against time", xlabel="training time (s)", ylabel=loss_label)
    gap.set(xlabel="training tokens", ylabel="difference in val_loss (below 0 is better)")
    gap.set_title(f"Difference from {arms[0].name}", parse_math=False)
    by_position.set(title="Last evaluation, by position", ylabel=loss_label)
    by_position.set_xlabel("position in the document (or in its piece, if it was cut)")
    by_position.set_xscale("log", base=2)
    by_position.xaxis.set_major_formatter(ScalarFormatter())
    for axes in (by_tokens, gap):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axes in (by_tokens, by_time, gap, by_position):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    several = any(len(arm.runs) > 1 for arm in arms)
    seeds = "Lines are means and bands span the seeds." if several else "One seed."
    caption = (
        f"{seeds} All arms are scored on the same targets. Grey mask rows carry no training loss."
    )
    body.supxlabel(caption, fontsize=9, color="#555555")
    figure.savefig(path, dpi=110)
