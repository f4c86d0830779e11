from collections import Counter

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from config import Config
from data import packing
from data.batches import collate
from data.heldout import shuffled_pieces, validation_rows
from data.objective import Objective, prefix_at_split
from data.packing import Piece, TrainingRows
from system.ops import IGNORE


def epoch(stream):
    number, rows = stream.epoch, []
    while True:
        cursor, row = stream.cursor, stream.take(1)
        if stream.epoch != number:
            stream.seek(cursor)
            return rows
        rows += row


def held_out(bounds, cfg):
    rng = np.random.default_rng(0)
    return validation_rows(shuffled_pieces(bounds, cfg, rng), cfg, rng)


def covered(rows):
    return Counter(p.start + i for row in rows for p in row for i in range(p.length))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=60), st.integers(1, 33))
def test_every_token_is_a_target_once_and_only_long_documents_are_cut(lengths, size):
    bounds, cfg = np.cumsum([0, *lengths]), Config(block_size=size, eval_tokens=0)
    for rows in (epoch(TrainingRows(bounds, size, seed=1)), list(held_out(bounds, cfg))):
        assert covered(rows) == Counter(range(bounds[-1]))
        for row in rows:
            assert sum(piece.length for piece in row) <= size
            for piece in row:
                i = np.searchsorted(bounds, piece.start, "right") - 1
                assert piece.start + piece.length <= bounds[i + 1]
                assert piece.length == lengths[i] or lengths[i] > size
    assert all(
        1 <= p.split <= p.length for row in epoch(TrainingRows(bounds, size, 1)) for p in row
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(0, 19), st.integers(1, 9))
def test_whether_a_target_is_scored_does_not_depend_on_the_text_after_it(lengths, which, more):
    def scored(lengths):
        bounds = np.cumsum([0, *lengths])
        rows = held_out(bounds, Config(block_size=40, eval_tokens=100))
        pieces = [p for row in rows for p in row if p.start == bounds[which]]
        return [q for p in pieces for q in range(p.split - 1, p.length)]

    which %= len(lengths)
    longer = [n + more * (i == which) for i, n in enumerate(lengths)]
    assert scored(lengths) == [q for q in scored(longer) if q < lengths[which]]


def test_buffers_cover_the_epoch_and_a_cursor_resumes_anywhere(monkeypatch):
    monkeypatch.setattr(packing, "BUFFER_DOCUMENTS", 10)
    monkeypatch.setattr(packing, "BUFFER_ROWS", 2)
    bounds = np.cumsum([0, *np.random.default_rng(0).integers(1, 50, 96)])
    stream = TrainingRows(bounds, 32, seed=0)
    assert stream.n_buffers == 9 and covered(epoch(stream)) == Counter(range(bounds[-1]))
    for _ in range(30):
        assert TrainingRows(bounds, 32, 0, stream.cursor).take(7) == stream.take(7)


def test_cuts_and_order_move_with_the_epoch_and_the_seed():
    bounds = np.array([0, 6400])
    stream = TrainingRows(bounds, 64, seed=0)
    first, other = epoch(stream), epoch(TrainingRows(bounds, 64, seed=1))
    stream.seek((1, 0, 0))
    cuts = [
        frozenset(p.start for row in rows for p in row) for rows in (first, other, epoch(stream))
    ]
    assert len(set(cuts)) == 3 and first != sorted(first)


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).lognormal(6, 1, 4000).astype(int) + 1
    rows = epoch(TrainingRows(np.cumsum([0, *lengths]), 1024, seed=0))
    assert lengths.sum() / (1024 * len(rows)) > 0.995


def collated(rows):
    """Two documents, "abc" and "de", with 0 as end-of-text."""
    return collate(
        np.array([0, 1, 2, 3, 0, 4, 5, 0]), rows, Config(block_size=9), torch.device("cpu")
    )


def test_a_document_ends_by_predicting_end_of_text_and_padding_predicts_nothing():
    rows = [[Piece(4, 3, split=2), Piece(0, 4, split=3)]]
    batch = collated(rows)
    assert batch.inputs[0, :7].tolist() == [0, 4, 5, 0, 1, 2, 3]
    assert batch.targets[0].tolist() == [4, 5, 0, 1, 2, 3, 0, IGNORE, IGNORE]
    assert batch.layout.position[0].tolist() == [0, 1, 2, 0, 1, 2, 3, 0, 1]
    suffix = collated(prefix_at_split(rows)).targets
    assert suffix[0].tolist() == [IGNORE, 5, 0, IGNORE, IGNORE, 3, 0, IGNORE, IGNORE]
    assert ((suffix != IGNORE) == batch.in_suffix).all()


def test_every_prefix_scores_each_target_once():
    for stride in (1, 3, 20):
        rows = Objective(False, False, stride).copied([[Piece(0, 10, 1), Piece(10, 1, 1)]], 16)
        scored = [p.start + q for row in rows for p in row for q in range(p.prefix - 1, p.length)]
        assert sorted(scored) == list(range(11))
