"""What each attention mask means. `python masks.py` draws them.

A mask is one function that says whether query q may see key k. Both count from the start of the
query's piece: a document, or a `block_size` part of a longer one. It may also ask for
    W   the `window` setting
    P   the length of the piece's prefix; a mask that does is scored only from q = P - 1 on.
The arguments are tensors, so write `&`, `|` and `~`. Kernels, skipped tiles, the KV cache, the
leak check and the pictures all follow from the function: a new mask needs no other edit.
"""

import argparse
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Rule = Callable[..., Tensor]
MASKS: dict[str, Rule] = {}


def mask(rule: Rule) -> Rule:
    """Makes a function available as --mask=its_name."""
    MASKS[rule.__name__] = rule
    return rule


@mask
def causal(q: Tensor, k: Tensor) -> Tensor:
    return k <= q


@mask
def window(q: Tensor, k: Tensor, W: int) -> Tensor:
    return (k <= q) & (q - k < W)


@mask
def prefix(q: Tensor, k: Tensor, P: Tensor) -> Tensor:
    return (k <= q) | (k < P)


# The same rule on other data: a copy of each piece for P = 1, 1 + stride, ... (data/batches.py).
MASKS["every_prefix"] = prefix


class Layout(NamedTuple):
    """How pieces lie in a batch, token by token. A row's padding is a piece of its own."""

    position: Tensor  # (B, T) the token's place in its piece
    length: Tensor  # (B, T) the length of that piece
    prefix: Tensor  # (B, T) the P of that piece

    @classmethod
    def of(cls, lengths: Tensor, prefixes: Tensor, block_size: int) -> "Layout":
        """From the length and the P of pieces that, end to end, fill whole rows."""
        piece = torch.repeat_interleave(lengths)
        position = torch.arange(len(piece)) - (lengths.cumsum(0) - lengths)[piece]
        columns = position, lengths[piece], prefixes[piece]
        return cls(*(column.int().view(-1, block_size) for column in columns))


class Mask:
    """A rule together with its settings."""

    def __init__(self, name: str, window: int, document_mask: bool = True) -> None:
        self.name, self.window, self.document_mask = name, window, document_mask
        self.rule = MASKS[name]
        wanted = inspect.signature(self.rule).parameters
        self.has_window, self.has_prefix = "W" in wanted, "P" in wanted

    def allows(self, q: Tensor, k: Tensor, P: Tensor | int) -> Tensor:
        extras: dict[str, Tensor | int] = {"W": self.window} if self.has_window else {}
        if self.has_prefix:
            extras["P"] = P
        return self.rule(q, k, **extras)

    def sees(self, layout: Layout, row: Tensor | slice, query: Tensor, key: Tensor) -> Tensor:
        """The rule on a packed batch, inside the document mask. `query` and `key` index a row."""
        q = layout.position[row, query]
        k = key - (query - q)
        visible = self.allows(q, k, layout.prefix[row, query])
        if self.document_mask:
            visible = visible & (k >= 0) & (k < layout.length[row, query])
        return visible

    def dense(self, layout: Layout) -> Tensor:
        """(B, T, T): true where a query, down, may see a key, across."""
        index = torch.arange(layout.position.shape[1], device=layout.position.device)
        return self.sees(layout, slice(None), index[:, None], index)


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw every mask on a packed example.")
    parser.add_argument("--picture", metavar="FILE.png", help="also save them as an image")
    draw(parser.parse_args().picture)
