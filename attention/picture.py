"""The masks, drawn."""

import argparse

import numpy as np
import torch
from torch import Tensor

from attention.facts import layer_masks
from config import Config
from data.layout import Layout
from data.objective import Objective
from masks import MASKS
from system.errors import one_line_errors

EXAMPLE = "abcdef\n"  # the text, over and over, for rules that read tokens


def example(lengths: list[int], prefixes: list[int], progress: float) -> Layout:
    layout = Layout.of(torch.tensor(lengths), torch.tensor(prefixes), sum(lengths))
    return layout.holding(torch.tensor(list(EXAMPLE.encode()))[layout.position % len(EXAMPLE)]).at(
        progress
    )


def shade(cfg: Config, layout: Layout, index: Tensor) -> Tensor:
    """For these queries and keys, the share of the layers and heads in which one sees the other."""
    grids = [mask.grid(layout, torch.tensor([0]), index, index)[0] for mask in layer_masks(cfg)]
    return torch.stack([grid.float().mean(0) for grid in grids]).mean(0)


def thumbnail(cfg: Config, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A run's mask to scale, on two documents: (size, size) shades, and the rows with loss."""
    T, objective = cfg.block_size, Objective.of(cfg)
    lengths = [T * n // 10 for n in (1, 2, 3)] if objective.stride else [2 * T // 3]
    lengths = [n for n in (*lengths, T - sum(lengths)) if n]
    prefixes = [max(1, n - objective.stride + 1 if objective.stride else n // 2) for n in lengths]
    layout = example(lengths, prefixes, progress=0.5)
    fine = (torch.arange(5 * size) * T // (5 * size)).int()
    seen = shade(cfg, layout, fine).view(size, 5, size, 5).mean((1, 3))
    scored = (layout.position >= layout.prefix - 1)[0, fine[::5]]
    every_row = not (objective.suffix_only or objective.stride)
    return seen.numpy(), scored.numpy() | every_row


def draw(picture: str | None) -> None:
    layout, index = example([12, 5, 7], [6, 2, 4], progress=0.3), torch.arange(24).int()
    grids = {
        name: shade(Config(mask=name, window=4, block_size=24, n_layer=2, n_head=4), layout, index)
        for name, rule in MASKS.items()
        if name == rule.__name__
    }
    print("Three packed documents, with W = 4, P = 6, 2, 4 and progress = 0.3. Queries run down,")
    print("keys across, and + is for some of two layers and four heads. Token 6 is a newline.")
    for name, grid in grids.items():
        print(f"\n{name}")
        for row in grid.tolist():
            print(" ".join({0: ".", 1: "#"}.get(share, "+") for share in row))
    if picture:
        from matplotlib.figure import Figure

        rows = -(-len(grids) // 5)
        figure = Figure(figsize=(10, 2.2 * rows), layout="constrained")
        for i, (name, grid) in enumerate(grids.items(), start=1):
            axes = figure.add_subplot(rows, 5, i, title=name, xticks=[], yticks=[], aspect=1)
            axes.pcolormesh(grid, cmap="Blues", vmin=-0.1, vmax=1.3, edgecolors="white", lw=0.3)
            axes.invert_yaxis()
        figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw every mask on a packed example.")
    parser.add_argument("--picture", metavar="FILE.png", help="also save them as an image")
    with one_line_errors():
        draw(parser.parse_args().picture)
