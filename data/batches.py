"""Rows to tensors: which prefix each piece is read with, and which of its targets count."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.packing import Piece, Row, Rows
from data.shards import Corpus
from masks import Layout
from ops import IGNORE

PADDING = -1  # the start of a piece that only fills its row


class Batch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), IGNORE on padding and inside a prefix
    in_suffix: Tensor  # (B, T), true for the targets from each piece's split on
    real: Tensor  # (B, T), false on padding
    layout: Layout


def prefix_at_split(rows: list[Row]) -> list[Row]:
    """The text before each piece's split becomes its prefix."""
    return [[piece._replace(prefix=piece.split) for piece in row] for row in rows]


def every_prefix(rows: list[Row], stride: int, size: int) -> list[Row]:
    """A copy of each piece for P = 1, 1 + stride, ..., cut after its `stride` targets."""
    copies = [
        piece._replace(prefix=P, length=min(P - 1 + stride, piece.length))
        for row in rows
        for piece in row
        for P in range(1, piece.length + 1, stride)
    ]
    return list(Rows(np.array(copies), size)) if copies else []


def count_tokens(rows: list[Row]) -> int:
    return sum(piece.length for row in rows for piece in row)


def count_targets(rows: list[Row]) -> int:
    return sum(piece.length - piece.prefix + 1 for row in rows for piece in row)


def collate(corpus: Corpus, rows: list[Row], size: int) -> Batch:
    pieces = []
    for row in rows:
        gap = size - count_tokens([row])
        pieces += [*row, Piece(PADDING, gap, 1)] if gap else row
    start, length, split, prefix = np.array(pieces).T.copy()
    layout = Layout.of(torch.from_numpy(length), torch.from_numpy(prefix), size)

    position = layout.position.numpy()
    start, split = (np.repeat(x, length).reshape(-1, size) for x in (start, split))
    real = start != PADDING
    inputs, targets = corpus.take(np.stack([start + position, start + position + 1]) * real)
    scored = real & (position >= layout.prefix.numpy() - 1)
    arrays = inputs, np.where(scored, targets, IGNORE), scored & (position >= split - 1), real
    inputs, targets, in_suffix, real = map(torch.from_numpy, arrays)
    return Batch(inputs, targets, in_suffix, real, layout)


def micro_batches(
    corpus: Corpus, rows: list[Row], size: int, batch_size: int, static: bool
) -> Iterator[Batch]:
    """With `static`, empty rows give the last batch the shape of the others."""
    for i in range(0, len(rows), batch_size):
        part = rows[i : i + batch_size]
        yield collate(corpus, part + [[]] * (batch_size - len(part)) * static, size)
