"""A rule from masks.py, bound to its settings and applied to a packed batch."""

import inspect

import torch
from torch import Tensor

from data.layout import Layout
from masks import MASKS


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
