"""The masks, drawn."""

import argparse

import torch

from attention.rule import Mask
from data.layout import Layout
from masks import MASKS


def draw(picture: str | None) -> None:
    layout = Layout.of(torch.tensor([12, 5, 7]), torch.tensor([6, 2, 4]), block_size=24)
    names = [name for name, rule in MASKS.items() if name == rule.__name__]
    grids = {name: Mask(name, window=4).dense(layout)[0] for name in names}
    print("Three packed documents, with W = 4 and P = 6, 2, 4. Queries run down, keys across.")
    for name, grid in grids.items():
        print(f"\n{name}")
        for row in grid.tolist():
            print(" ".join("#" if visible else "." for visible in row))
    if picture:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(2.6 * len(grids), 2.9), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(grids), squeeze=False)[0], grids):
            axes.pcolormesh(grids[name], cmap="Blues", vmin=-0.1, vmax=1.3, edgecolors="white")
            axes.set(title=name, xlabel="key", ylabel="query", xticks=[], yticks=[], aspect=1)
            axes.invert_yaxis()
        figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw every mask on a packed example.")
    parser.add_argument("--picture", metavar="FILE.png", help="also save them as an image")
    draw(parser.parse_args().picture)
