"""Where the pieces lie in a packed batch."""

from typing import NamedTuple

import torch
from torch import Tensor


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
