import os
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from data import shards
from data.shards import Corpus
from system.errors import UserError

EOT, VOCAB = 9, 10


def llmc(path, tokens, magic=(20240520, 1), code="H"):
    header = struct.pack("<256i", *magic, len(tokens), *[0] * 253)
    path.write_bytes(header + struct.pack(f"<{len(tokens)}{code}", *tokens))
    return path


@pytest.mark.parametrize("seed", range(25))
def test_shards_cut_anywhere_read_as_one_stream_with_end_of_text_at_both_ends(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 7)
    rng = np.random.default_rng(seed)
    tokens = rng.integers(7, VOCAB, rng.integers(1, 60))
    pieces = np.split(tokens, np.sort(rng.integers(len(tokens) + 1, size=3)))
    corpus = Corpus([llmc(tmp_path / f"{i}.bin", p) for i, p in enumerate(pieces)], EOT, VOCAB)
    stream = [EOT] * int(tokens[0] != EOT) + tokens.tolist() + [EOT] * int(tokens[-1] != EOT)
    assert corpus.bounds.tolist() == [i for i, token in enumerate(stream) if token == EOT]
    positions = rng.integers(len(stream), size=(5, 40))
    taken = corpus.take(positions)
    assert taken.dtype == np.int64
    assert taken.tolist() == [[stream[i] for i in row] for row in positions]


@pytest.mark.parametrize(
    ("tokens", "bounds"), [([1, 2, EOT, 3, EOT], [0, 3, 5]), ([1, 2, 3], [0, 4]), ([], [0])]
)
def test_nanogpt_files_have_no_header_and_perhaps_no_end_of_text(tmp_path, tokens, bounds):
    np.array(tokens, "<u2").tofile(tmp_path / "train.bin")
    corpus = Corpus([tmp_path / "train.bin"], EOT, VOCAB)
    assert corpus.bounds.tolist() == bounds
    assert corpus.take(np.arange(len(tokens) + 1)).tolist() == [EOT, *tokens]


@pytest.mark.parametrize(
    ("width", "magic", "code"), [(2, (20240520, 1), "H"), (4, (20240801, 7), "I")]
)
def test_written_shards_are_llmc_files_byte_for_byte(tmp_path, monkeypatch, width, magic, code):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 4)
    writer = shards.Writer(tmp_path, "train", width)
    for tokens in ([0, 1, 2], [3], [4, 5, 6, 7, 8, 9]):
        writer.write(struct.pack(f"<{len(tokens)}{code}", *tokens))
    writer.close()
    written = [path.read_bytes() for path in sorted(tmp_path.glob("train_*"))]
    parts = [0, 1, 2, 3], [4, 5, 6, 7], [8, 9]
    assert written == [llmc(tmp_path / "x", part, magic, code).read_bytes() for part in parts]


def test_the_fingerprint_follows_the_tokens_and_not_the_files(tmp_path):
    def fingerprint(**files):
        paths = [llmc(tmp_path / name, tokens) for name, tokens in files.items()]
        return Corpus(paths, EOT, VOCAB).fingerprint

    assert (
        fingerprint(a=[EOT, 1, 2]) == fingerprint(b=[EOT], c=[1, 2]) != fingerprint(d=[EOT, 2, 1])
    )


def test_the_index_is_kept_in_the_cache_until_a_shard_changes(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    path = llmc(tmp_path / "mine" / "a.bin", [EOT, 1, EOT, 2])
    Corpus([path], EOT, VOCAB)
    with monkeypatch.context() as patch:
        patch.delattr(Corpus, "write_index")
        assert Corpus([path], EOT, VOCAB).bounds.tolist() == [0, 2, 4]
    llmc(path, [EOT, 1, 2, 3, EOT, 4])
    assert Corpus([path], EOT, VOCAB).bounds.tolist() == [0, 4, 6]
    assert os.listdir(path.parent) == ["a.bin"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-2], "truncated"),
        (lambda data: data[:8], "truncated"),
        (lambda data: data + b"\0\0", "truncated or damaged"),
        (lambda data: b"x" + data[1:], "not a token shard"),
        (lambda data: data[:-2] + struct.pack("<H", VOCAB), "token id 10, outside"),
    ],
)
def test_a_damaged_shard_is_named_at_opening(tmp_path, damage, message):
    path = llmc(tmp_path / "a.bin", [EOT, 1, 2])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"a.bin .*{message}"):
        Corpus([path], EOT, VOCAB)


def test_reading_many_shards_leaves_no_descriptor_open(tmp_path):
    corpus = Corpus([llmc(tmp_path / f"{i}.bin", [EOT, 1]) for i in range(50)], EOT, VOCAB)
    before = len(os.listdir("/dev/fd"))
    assert corpus.take(np.arange(100)).tolist() == [EOT, 1] * 50
    assert len(os.listdir("/dev/fd")) <= before


def test_a_call_opens_each_shard_that_it_needs_once(tmp_path, monkeypatch):
    paths = [llmc(tmp_path / f"{i}.bin", [EOT, i] * 50) for i in range(3)]
    corpus, opened = Corpus(paths, EOT, VOCAB), []

    def counting(path, *args, **options):
        opened.append(path)
        return open(path, *args, **options)

    monkeypatch.setattr(shards, "open", counting, raising=False)
    assert corpus.take(np.array([201, 1, 299, 51, 7, 251])).tolist() == [2, 0, 2, 0, 0, 2]
    assert opened == [paths[0], paths[2]]


def test_threads_may_take_at_once(tmp_path):
    rng = np.random.default_rng(0)
    stream = np.array([EOT, *rng.integers(VOCAB, size=2999)])
    paths = [llmc(tmp_path / f"{i}.bin", part) for i, part in enumerate(np.split(stream, 3))]
    positions = rng.integers(len(stream), size=(40, 100))
    with ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(Corpus(paths, EOT, VOCAB).take, positions))
    assert np.array_equal(taken, stream[positions])
