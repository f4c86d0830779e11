"""Token files, in llm.c's layout, numpy's or none, read as one stream of documents."""

import hashlib
import os
import re
from array import array
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from data import cache
from system import source
from system.errors import UserError
from system.files import replacing

HEADER_BYTES = 1024  # 256 int32: magic, version, token count, zeros
MAGIC = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes in a token
NOT_TOKENS = re.compile(rb"PK\x03\x04|\x80[\x04\x05]\x95|\x1f\x8b\x08|\x28\xb5\x2f\xfd")
PAIRS = "{}_pairs.int32"  # beside one side's shards of pairs: see Corpus
SHARD_TOKENS = 100_000_000
BLOCK_TOKENS = 1 << 20  # the most that is held in memory while scanning or copying
DIGEST_BYTES, SAMPLE_BYTES = 32, 1 << 16


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    length: int

    def read(self, start: int, count: int) -> np.ndarray:
        return self.read_runs([(start, count)])[0]

    def read_runs(self, runs: list[tuple[int, int]]) -> list[np.ndarray]:
        """The tokens of each run, given as its start and count."""
        width = self.dtype.itemsize
        spans = [(self.offset + start * width, count * width) for start, count in runs]
        with open(self.path, "rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):  # lets the kernel fetch cold runs all at once
                for offset, size in spans:
                    os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
            blocks = [os.pread(file.fileno(), size, offset) for offset, size in spans]
        return [np.frombuffer(block, self.dtype) for block in blocks]


def open_shard(path: Path) -> Shard:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(SAMPLE_BYTES)
    header = np.frombuffer(start.ljust(12), "<i4", 3).tolist()
    widths = [width for width, magic in MAGIC.items() if tuple(header[:2]) == magic]
    if widths:
        shard = Shard(path, np.dtype(f"<u{widths[0]}"), HEADER_BYTES, header[2])
    elif start.startswith(b"\x93NUMPY"):
        try:
            ids = np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is truncated or is not an array of ids ({error})") from None
        if ids.dtype.kind not in "iu" or not ids.flags.c_contiguous:
            raise UserError(f"{path} holds {ids.dtype}, and not token ids in row order")
        if ids.ndim == 2 and min(ids.shape) > 1 and (ids[:999, -1] == ids[:999, -2]).mean() > 0.5:
            raise UserError(f"{path} has padded rows; save them as input_ids with attention_mask")
        shard = Shard(path, ids.dtype, ids.offset, ids.size)
    else:
        width = headerless_width(path, start, size)
        shard = Shard(path, np.dtype(f"<u{width}"), 0, size // width)
    if size != shard.offset + shard.length * shard.dtype.itemsize:
        raise UserError(
            f"{path} is truncated or damaged: its {size:,} bytes are not {shard.length:,} tokens "
            f"of {8 * shard.dtype.itemsize} bits; copy or prepare it again"
        )
    return shard


def headerless_width(path: Path, start: bytes, size: int) -> int:
    """Narrow ids, read two at a time, make huge numbers: so the widest that fits is right."""
    is_text = len(start) > 100 and not re.search(
        "[\0-\x08\x0e-\x1f\ufffd]", start.decode(errors="replace")[:-1]
    )
    if is_text or NOT_TOKENS.match(start) or (size > 1024 and not any(start[12:1024])):
        what = "text, 8-bit ids, compressed, a pickle, or under an unknown header"
        what = "a Git LFS pointer; run `git lfs pull`" if b"git-lfs" in start[:30] else what
        raise UserError(f"{path} is not a token shard of 16, 32 or 64 bits: it is {what}")
    for width in (8, 4):
        ids = np.frombuffer(start, f"<u{width}", len(start) // width)
        limit = 2**19 if (ids & 0xFF00).any() else 2**16  # else they are pairs of very small ids
        if len(ids) and ids.max() < limit:
            return width
    return 2


def require_known(ids: np.ndarray, vocab_size: int, where: str) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise UserError(
            f"{where} holds token id {outside[0]}, outside the vocabulary of {vocab_size}: "
            "it is damaged, or --tokenizer is not the one that made it"
        )


class Writer:
    """Appends tokens to SIDE_000000.bin, SIDE_000001.bin, ... A document may span two."""

    def __init__(self, folder: Path, side: str, width: int) -> None:
        self.folder, self.side, self.width = folder, side, width
        self.file: BinaryIO | None = None
        self.tokens, self.pairs = 0, array("i")

    def write(self, data: bytes) -> None:
        while data:
            number, used = divmod(self.tokens, SHARD_TOKENS)
            if self.file is None:
                self.file = (self.folder / f"{self.side}_{number:06d}.bin").open("wb")
                self.file.write(bytes(HEADER_BYTES))
            written = self.file.write(data[: (SHARD_TOKENS - used) * self.width])
            self.tokens += written // self.width
            data = data[written:]
            if self.tokens % SHARD_TOKENS == 0:
                self.close()

    def finish(self) -> None:
        self.close()
        if self.pairs:
            with replacing(self.folder / PAIRS.format(self.side)) as partial:
                partial.write_bytes(self.pairs)

    def close(self) -> None:
        if self.file:
            count = (self.file.tell() - HEADER_BYTES) // self.width
            self.file.seek(0)
            self.file.write(np.array([*MAGIC[self.width], count], "<i4").tobytes())
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()
            self.file = None


class Corpus:
    """The shards of one side as a stream that begins and ends with end-of-text, real or supplied.

    `bounds` holds the position of every end-of-text, so document i has the inputs
    stream[bounds[i]:bounds[i + 1]] and the targets one further on. A row of `pairs` says where,
    from there, the inputs begin (at 1 if the prompt needs no lead) and where the answer does.
    The model reads end-of-text as `lead`, and is to predict it as `end`.
    """

    def __init__(
        self, paths: Sequence[Path], eot: int, vocab_size: int, pairs: Path | None = None
    ) -> None:
        self.eot = self.lead = self.end = eot
        self.shards = [shard for shard in map(open_shard, paths) if shard.length]
        for shard in self.shards:
            if eot > np.iinfo(shard.dtype).max:
                raise UserError(
                    f"{shard.path} has {shard.dtype} ids, too small for this --tokenizer"
                )
        lead = bool(self.shards) and self.shards[0].read(0, 1)[0] != eot
        self.starts = np.cumsum([int(lead), *(shard.length for shard in self.shards)])
        index = cache.entry(
            "index", cache.stamps(paths), eot, vocab_size, source.digest("data/shards.py")
        )
        cache.built(index, lambda file: self.write_index(file, vocab_size))
        self.fingerprint = np.fromfile(index, np.uint8, DIGEST_BYTES).tobytes().hex()
        self.bounds: np.ndarray = np.memmap(index, np.int64, "r", DIGEST_BYTES)
        self.pairs: np.ndarray | None = None
        if pairs:
            if pairs.stat().st_size != 8 * (len(self.bounds) - 1):
                raise UserError(f"{pairs} does not fit its shards; use all, or prepare them again")
            self.pairs = np.memmap(pairs, np.int32, "r").reshape(-1, 2)
            digest = hashlib.sha256(self.fingerprint.encode())
            digest.update(self.pairs.data)
            self.fingerprint = digest.hexdigest()

    def write_index(self, file: BinaryIO, vocab_size: int) -> None:
        """The tokens' digest, then the bounds, from one pass that also checks every id."""
        digest, ended = hashlib.sha256(str(self.eot).encode()), False
        file.seek(DIGEST_BYTES)
        if self.starts[0]:
            file.write(np.int64(0).tobytes())
        for shard, start in zip(self.shards, self.starts):
            for at in range(0, shard.length, BLOCK_TOKENS):
                tokens = shard.read(at, BLOCK_TOKENS)
                require_known(tokens, vocab_size, f"{shard.path} (read as {shard.dtype})")
                digest.update(tokens.data)
                file.write((np.flatnonzero(tokens == self.eot) + start + at).tobytes())
                ended = tokens[-1] == self.eot
        if not ended:
            file.write(self.starts[-1].tobytes())
        file.seek(0)
        file.write(digest.digest())

    def read(self, start: int, end: int) -> np.ndarray:
        """One run of the stream, at far less cost for each token than `take`."""
        tokens = np.full(end - start, self.eot, np.int64)
        for shard, at in zip(self.shards, self.starts.tolist()):
            first, last = max(start, at), min(end, at + shard.length)
            if first < last:
                tokens[first - start : last - start] = shard.read(first - at, last - first)
        return tokens

    def take(self, positions: np.ndarray) -> np.ndarray:
        """The tokens at these positions, with one read for each run. Any thread may call it."""
        flat = positions.ravel()
        tokens = np.full(flat.shape, self.eot, np.int64)
        order = np.argsort(flat, kind="stable")  # quick, since positions come in runs
        flat = flat[order]
        edges = np.searchsorted(flat, self.starts).tolist()  # outside lie the supplied ends
        for shard, start, (first, last) in zip(self.shards, self.starts, pairwise(edges)):
            if first == last:
                continue
            wanted, places = flat[first:last] - start, order[first:last]
            gaps = np.flatnonzero(np.diff(wanted) > 1) + 1
            cuts = list(pairwise([0, *gaps.tolist(), len(wanted)]))
            runs = [(wanted[a], wanted[b - 1] - wanted[a] + 1) for a, b in cuts]
            for (a, b), run in zip(cuts, shard.read_runs(runs)):
                tokens[places[a:b]] = run[wanted[a:b] - wanted[a]]
        return tokens.reshape(positions.shape)
