"""Where the pieces lie in a packed batch: all that a mask's rule may ask about it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Token by token. A row's padding is a piece of its own."""

    position: Tensor  # (B, T) the token's place in its piece
    length: Tensor  # (B, T) the length of that piece
    prefix: Tensor  # (B, T) the P of that piece
    token: Tensor  # (B, T) its id
    progress: Tensor  # () how far training has come

    @classmethod
    def of(cls, lengths: Tensor, prefixes: Tensor, block_size: int) -> "Layout":
        """From the length and the P of pieces that, end to end, fill whole rows."""
        piece = torch.repeat_interleave(lengths)
        position = torch.arange(len(piece)) - (lengths.cumsum(0) - lengths)[piece]
        columns = position, lengths[piece], prefixes[piece]
        position, length, prefix = (column.int().view(-1, block_size) for column in columns)
        return cls(position, length, prefix, torch.zeros_like(position), torch.tensor(1.0))

    def holding(self, tokens: Tensor) -> "Layout":
        return self._replace(token=tokens.int().cpu())

    def at(self, progress: float) -> "Layout":
        return self._replace(progress=torch.tensor(progress, dtype=torch.float32))
