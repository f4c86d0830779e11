"""Rows to tensors: each rank's share of a step in micro-batches, read while the last step runs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from config import Config
from data.layout import Layout
from data.objective import Objective
from data.packing import Cursor, Piece, Row, TrainingRows
from data.shards import Corpus
from system.machine import Machine, send
from system.ops import IGNORE

PADDING = -1  # the start of a piece that only fills its row
Item = TypeVar("Item")


class Batch(NamedTuple):
    """Each tensor is (B, T). The first three are on the model's device."""

    inputs: Tensor
    positions: Tensor
    targets: Tensor  # IGNORE on padding and inside a prefix
    in_suffix: Tensor  # true for the targets from each piece's split on
    real: Tensor  # false on padding
    layout: Layout
    piece: Tensor  # a number that a piece and its copies share, and no other in the same Batches


def count_tokens(rows: list[Row]) -> int:
    return sum(piece.length for row in rows for piece in row)


def count_targets(rows: list[Row]) -> int:
    return sum(piece.length - piece.prefix + 1 for row in rows for piece in row)


def fetch(corpus: Corpus, rows: list[Row]) -> tuple[np.ndarray, list[Row]]:
    """The tokens of these rows, and the rows with their starts counted in that excerpt."""
    positions, moved, at = [np.zeros(2, np.int64)], [], 2  # padding reads the first two
    for row in rows:
        pieces = []
        for piece in row:
            positions.append(np.arange(piece.start, piece.start + piece.length + 1))
            pieces.append(piece._replace(start=at))
            at += piece.length + 1
        moved.append(pieces)
    tokens = corpus.take(np.concatenate(positions))
    starts = np.array([0, *(piece.start for row in moved for piece in row)])
    leads = starts[tokens[starts] == corpus.eot]
    tokens[tokens == corpus.eot], tokens[leads] = corpus.end, corpus.lead
    return tokens, moved


def collate(tokens: np.ndarray, rows: list[Row], cfg: Config, device: torch.device) -> Batch:
    size, pieces = cfg.block_size, []
    for row in rows:
        gap = size - count_tokens([row])
        pieces += [*row, Piece(PADDING, gap, 1)] if gap else row
    start, length, split, prefix = np.array(pieces).T.copy()
    layout = Layout.of(torch.from_numpy(length), torch.from_numpy(prefix), size)

    position = layout.position.numpy()
    start, split = (np.repeat(x, length).reshape(-1, size) for x in (start, split))
    real = start != PADDING
    scored = real & (position >= layout.prefix.numpy() - 1)
    at = np.where(real, start + position, 0)
    inputs = torch.from_numpy(tokens[at])
    along_row = np.tile(np.arange(size, dtype=np.int32), (len(rows), 1))
    return Batch(
        inputs=send(inputs, device),
        positions=send(torch.from_numpy(position if cfg.document_mask else along_row), device),
        targets=send(torch.from_numpy(np.where(scored, tokens[at + 1], IGNORE)), device),
        in_suffix=torch.from_numpy(scored & (position >= split - 1)),
        real=torch.from_numpy(real),
        layout=layout.holding(inputs),
        piece=torch.from_numpy(start),
    )


class Batches:
    """This rank's share of rows that all ranks hold: always at least one micro-batch, if empty."""

    def __init__(self, corpus: Corpus, rows: list[Row], cfg: Config, machine: Machine) -> None:
        self.cfg, self.machine, objective = cfg, machine, Objective.of(cfg)
        self.source_tokens, self.targets = count_tokens(rows), count_targets(rows)  # of all ranks
        self.tokens, own = fetch(corpus, rows[machine.rank :: machine.world_size])
        self.own_tokens = count_tokens(own)
        self.rows = objective.copied(own, cfg.block_size) or [[]]
        self.size = cfg.micro_batch_size
        if not objective.stride:
            self.size = min(self.size, -(-cfg.global_batch_size // machine.world_size))

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        for i in range(0, len(self.rows), self.size):
            rows = self.rows[i : i + self.size]
            if self.machine.compile:  # empty rows give the last the shape of the others
                rows += [[] for _ in range(self.size - len(rows))]
            yield collate(self.tokens, rows, self.cfg, self.machine.device)


def training_steps(
    corpus: Corpus, stream: TrainingRows, cfg: Config, machine: Machine
) -> Iterator[tuple[Batches, Cursor]]:
    """Each step's micro-batches, and where the stream then stands."""
    objective = Objective.of(cfg)
    while True:
        rows = objective.training_rows(stream.take(cfg.global_batch_size))
        yield Batches(corpus, rows, cfg, machine), stream.cursor


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made in a thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
