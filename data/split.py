"""Tokenises a source on all cores, then deals its documents into training and validation shards.

A document's hash puts it in one of 65,536 buckets, and the split is decided per bucket. So copies
of a document share its fate, and memory does not depend on the size of the corpus.
"""

import math
import os
import struct
import tempfile
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

from config import Config
from data import cache, shards, sources
from data.sources import Chunk
from data.tokenizer import Tokenizer
from errors import UserError

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BUCKETS = 1 << 16
FEW = 10  # up to this many distinct documents, validation takes the end of the text
SHORTFALL = 0.25  # whole documents may miss val_fraction by this share of it before one is cut
ENTRY = struct.Struct("<Hq")  # a document's bucket and its tokens


def write_shards(cfg: Config, tokenizer: Tokenizer, folder: Path) -> None:
    width = 2 if tokenizer.vocab_size <= 1 << 16 else 4
    eot = tokenizer.eot.to_bytes(width, "little")
    train, val = (shards.Writer(folder, side, width) for side in ("train", "val"))
    with tempfile.TemporaryFile(dir=folder) as tokens, tempfile.TemporaryFile(dir=folder) as ledger:
        shares = validation_shares(spool(cfg, tokenizer, width, tokens, ledger), cfg.val_fraction)
        tokens.seek(0)
        ledger.seek(0)
        while entry := ledger.read(ENTRY.size):
            bucket, length = ENTRY.unpack(entry)
            held_out = round(length * shares.get(bucket, 0))
            for writer, count in ((train, length - held_out), (val, held_out)):
                for done in range(0, count, shards.BLOCK_TOKENS):
                    block = tokens.read(min(count - done, shards.BLOCK_TOKENS) * width)
                    writer.write(block if done else eot + block)
    train.close()
    val.close()
    if 0 < cfg.val_fraction < 1 and not (train.tokens and val.tokens):
        raise UserError(f"{cfg.data} is too short to split; give more text, or --val_data")
    cache.say(f"{cfg.data}: {train.tokens:,} training and {val.tokens:,} validation tokens")


def spool(
    cfg: Config, tokenizer: Tokenizer, width: int, tokens: IO[bytes], ledger: IO[bytes]
) -> dict[int, int]:
    """Writes all tokens and each document's entry. Returns tokens by bucket, latest seen last."""
    from tqdm import tqdm

    notes: Counter[str] = Counter()
    sizes: dict[int, int] = {}
    room, checksum, length = cfg.max_tokens or math.inf, 0, 0
    with tqdm(total=cfg.max_tokens or None, unit="tok", unit_scale=True, disable=None) as bar:
        for chunk, ids in encoded(sources.read(cfg, notes), tokenizer, np.dtype(f"<u{width}")):
            ids = ids if len(ids) <= room else ids[: int(room)]
            tokens.write(ids.data)
            bar.update(len(ids))
            checksum = zlib.crc32(chunk.group.encode() or ids.data, checksum)
            length, room = length + len(ids), room - len(ids)
            if not chunk.more or not room:
                bucket = checksum % BUCKETS
                ledger.write(ENTRY.pack(bucket, length))
                sizes[bucket] = sizes.pop(bucket, 0) + length
                checksum = length = 0
            if not room:
                break
    remarks = [f"{what}: {count:,}" for what, count in notes.items()]
    if not sizes:
        raise UserError("; ".join([f"{cfg.data} holds no text", *remarks]))
    for remark in remarks:
        cache.say(f"{cfg.data}: {remark}")
    return sizes


def encoded(
    chunks: Iterator[Chunk], tokenizer: Tokenizer, dtype: np.dtype
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """In order, with a bounded number of batches in flight. tiktoken releases the GIL."""

    def encode(batch: list[Chunk]) -> list[tuple[Chunk, np.ndarray]]:
        arrays = tokenizer.encode_all([chunk.text for chunk in batch])
        return [(chunk, ids.astype(dtype)) for chunk, ids in zip(batch, arrays)]

    pending: deque[Future] = deque()
    with ThreadPoolExecutor(CORES) as pool:
        batch, size = [], 0
        for chunk in chunks:
            batch.append(chunk)
            size += len(chunk.text) + 100  # a short document costs more than its text
            if size >= sources.CHUNK_CHARS:
                pending.append(pool.submit(encode, batch))
                batch, size = [], 0
                if len(pending) > 2 * CORES:
                    yield from pending.popleft().result()
        pending.append(pool.submit(encode, batch))
        for future in pending:
            yield from future.result()


def validation_shares(sizes: dict[int, int], fraction: float) -> dict[int, float]:
    """By bucket, the share of each document, from its end, that is held out."""
    total, few = sum(sizes.values()), len(sizes) <= FEW
    wanted = missing = total - int(total * (1 - fraction))  # rounded as nanoGPT does
    shares: dict[int, float] = {}
    order = list(reversed(sizes)) if few else sorted(sizes)
    for bucket in order:
        if sizes[bucket] <= missing:
            shares[bucket] = 1
            missing -= sizes[bucket]
        elif few:
            break
    if missing > (0 if few else SHORTFALL * wanted):
        bucket = next(bucket for bucket in order if bucket not in shares)
        shares[bucket] = missing / sizes[bucket]
    return shares
