"""Documents to rows: cut the long ones, best-fit the pieces, and lose no token."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

BUFFER_DOCUMENTS, BUFFER_ROWS = 4096, 512  # a buffer holds about the larger of the two


class Piece(NamedTuple):
    start: int  # where its inputs begin in the token stream
    length: int
    split: int  # from 1: the targets from position split - 1 on, if any, are its suffix
    prefix: int = 1  # the P that a mask is given; targets before position P - 1 carry no loss


Row = list[Piece]
Cursor = tuple[int, int, int]  # epoch, buffer, row


def cut(starts: np.ndarray, lengths: np.ndarray, first: np.ndarray | int, size: int) -> np.ndarray:
    """(pieces, 2) starts and lengths. A document above `size` is cut at first, first + size, ..."""
    first = np.where(lengths > size, first, lengths)
    counts = 1 + -((first - lengths) // size)
    document = np.repeat(np.arange(len(starts)), counts)
    nth = np.arange(len(document)) - (np.cumsum(counts) - counts)[document]
    end = first[document] + nth * size
    begin, end = np.maximum(end - size, 0), np.minimum(end, lengths[document])
    return np.stack([starts[document] + begin, end - begin], axis=1)


def best_fit(lengths: np.ndarray, size: int) -> np.ndarray:
    """Each piece's row. Longest first, a piece goes to the fullest row that can take it."""
    order = np.argsort(-lengths, kind="stable")
    n_rows = int((2 * lengths > size).sum())  # no two of these can share a row
    rows = np.empty(len(lengths), dtype=np.int64)
    rows[order[:n_rows]] = np.arange(n_rows)
    room = size - lengths[order[:n_rows]]
    gaps = list(zip(room[room > 0].tolist(), np.flatnonzero(room).tolist()))  # kept sorted
    for piece, length in zip(order[n_rows:].tolist(), lengths[order[n_rows:]].tolist()):
        i = bisect.bisect_left(gaps, (length, 0))
        if i < len(gaps):
            gap, row = gaps.pop(i)
        else:
            gap, row, n_rows = size, n_rows, n_rows + 1
        rows[piece] = row
        if gap > length:
            bisect.insort(gaps, (gap - length, row))
    return rows


class Rows:
    """Pieces, given as an array with Piece's columns, packed into rows of `size`."""

    def __init__(self, pieces: np.ndarray, size: int) -> None:
        rows = best_fit(pieces[:, 1], size)
        self.pieces = pieces[np.argsort(rows, kind="stable")]
        self.counts = np.bincount(rows)
        self.ends = np.cumsum(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, row: int) -> Row:
        end = self.ends[row]
        return [Piece(*piece) for piece in self.pieces[end - self.counts[row] : end].tolist()]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))


def with_splits(pieces: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([pieces, rng.integers(1, pieces[:, 1], endpoint=True)])


def whole_pairs(
    bounds: np.ndarray, pairs: np.ndarray, documents: np.ndarray, size: int
) -> np.ndarray:
    """(pieces, 3): the start, length and split of each of these pairs that fits in a row."""
    begins, splits = pairs[documents].T
    starts, ends = bounds[documents] + begins, bounds[documents + 1]
    return np.column_stack([starts, ends - starts, splits - begins])[ends - starts <= size]


def shuffled(n: int, rng: np.random.Generator, lo: int, hi: int) -> np.ndarray:
    """Items lo to hi of a permutation of range(n) that is never held whole."""
    step = next(s for s in itertools.count(int(rng.uniform(0.2, 0.8) * n)) if math.gcd(s, n) == 1)
    return (np.arange(lo, hi) * step + rng.integers(n)) % n


class TrainingRows:
    """An endless stream of rows that follows from the data and the seed alone."""

    def __init__(
        self,
        bounds: np.ndarray,
        size: int,
        seed: int,
        cursor: Cursor = (0, 0, 0),
        pairs: np.ndarray | None = None,
    ) -> None:
        self.bounds, self.size, self.seed, self.pairs = bounds, size, seed, pairs
        documents, tokens = len(bounds) - 1, int(bounds[-1] - bounds[0])
        self.n_buffers = max(1, min(documents // BUFFER_DOCUMENTS, tokens // size // BUFFER_ROWS))
        self.seek(cursor)

    def seek(self, cursor: Cursor) -> None:
        self.epoch, self.buffer, self.row = cursor
        n = len(self.bounds) - 1
        lo, hi = (n * b // self.n_buffers for b in (self.buffer, self.buffer + 1))
        documents = shuffled(n, np.random.default_rng([self.seed, self.epoch, 0]), lo, hi)

        rng = np.random.default_rng([self.seed, self.epoch, 1 + self.buffer])
        if self.pairs is None:
            starts, ends = self.bounds[documents], self.bounds[documents + 1]
            first = rng.integers(1, self.size, len(documents), endpoint=True)
            pieces = with_splits(cut(starts, ends - starts, first, self.size), rng)
        else:
            pieces = whole_pairs(self.bounds, self.pairs, documents, self.size)
        self.rows = Rows(pieces, self.size)
        self.order = rng.permutation(len(self.rows))

    @property
    def cursor(self) -> Cursor:
        return self.epoch, self.buffer, self.row

    def take(self, count: int) -> list[Row]:
        taken = []
        for _ in range(count):
            if self.row == len(self.rows):
                wrapped, buffer = divmod(self.buffer + 1, self.n_buffers)
                self.seek((self.epoch + wrapped, buffer, 0))
            taken.append(self.rows[self.order[self.row]])
            self.row += 1
        return taken

    def __str__(self) -> str:
        fill = self.rows.pieces[:, 1].sum() / (len(self.rows) * self.size)
        kind = "documents" if self.pairs is None else "pairs"
        several = (self.rows.counts > 1).mean()
        return (
            f"{len(self.bounds) - 1:,} {kind}, {self.bounds[-1] - self.bounds[0]:,} tokens; "
            f"rows are {fill:.1%} full and {several:.0%} hold several {kind}"
        )
