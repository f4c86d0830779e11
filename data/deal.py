"""Spools a source's tokens, then deals its documents into training and validation shards.

A document's hash puts it in one of 65,536 buckets, and the side is decided per bucket. So copies
of a document share its fate, and memory does not depend on the size of the corpus.
"""

import json
import math
import os
import struct
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO

from config import Config
from data import cache, shards, sources
from data.chunks import Chunk
from data.encoding import encoded
from data.tokenizer import Tokenizer
from system.errors import UserError
from system.files import write_text

BUCKETS = 1 << 16
FEW = 10  # up to this many distinct documents, validation takes the end of the text
SHORTFALL = 0.25  # whole documents may miss val_fraction by this share of it before one is cut
ENTRY = struct.Struct("<Hqii")  # a document's bucket and tokens, and a row of Corpus.pairs or 0, 0
PROGRESS = "progress.json"
SAVE_SECONDS = 1.0  # progress is saved at the end of a file, but no more often than this


def write_shards(cfg: Config, tokenizer: Tokenizer, folder: Path, work: Path) -> list[str]:
    """Goes on from what an interrupted call left in `work`. Returns what was skipped or changed."""
    width = 2 if max(tokenizer.vocab_size - 1, tokenizer.separator) < 1 << 16 else 4
    eot = tokenizer.separator.to_bytes(width, "little")
    train, val = (shards.Writer(folder, side, width) for side in ("train", "val"))
    work.mkdir(parents=True, exist_ok=True)
    with (work / "tokens").open("a+b") as tokens, (work / "ledger").open("a+b") as ledger:
        notes = spool(cfg, tokenizer, width, tokens, ledger, work / PROGRESS)
        sizes: dict[int, int] = {}  # tokens by bucket, latest seen last
        is_pair, several = set(), set()
        for bucket, length, _, split in entries(ledger):
            if bucket in sizes:
                several.add(bucket)
            sizes[bucket] = sizes.pop(bucket, 0) + length
            is_pair.add(split > 0)
        if len(is_pair) > 1:
            (work / PROGRESS).unlink()
            raise UserError(f"{cfg.data} mixes pairs with plain text; give files of one kind")
        shares = validation_shares(sizes, cfg.val_fraction, set(sizes) if any(is_pair) else several)
        tokens.seek(0)
        for bucket, length, begin, split in entries(ledger):
            held_out = round(length * shares.get(bucket, 0))
            for writer, count in ((train, length - held_out), (val, held_out)):
                if count and split:
                    writer.pairs.extend([begin, split])
                for done in range(0, count, shards.BLOCK_TOKENS):
                    block = tokens.read(min(count - done, shards.BLOCK_TOKENS) * width)
                    writer.write(block if done else eot + block)
    train.finish()
    val.finish()
    remarks = [f"{what}: {count:,}" for what, count in notes.items()]
    if not sizes or (0 < cfg.val_fraction < 1 and not (train.tokens and val.tokens)):
        (work / PROGRESS).unlink(missing_ok=True)  # there is nothing to go on with
        if not sizes:
            raise UserError("; ".join([f"{cfg.data} holds no text", *remarks]))
        why = (
            "is copies of one document" if several and not any(is_pair) else "is too short to split"
        )
        raise UserError(f"{cfg.data} {why}; give more text, or --val_data")
    cache.say(f"{cfg.data}: {train.tokens:,} training and {val.tokens:,} validation tokens")
    return remarks


def entries(ledger: IO[bytes]) -> Iterator[tuple[int, ...]]:
    ledger.seek(0)
    while block := ledger.read(ENTRY.size * 4096):
        yield from ENTRY.iter_unpack(block)


def spool(
    cfg: Config, tokenizer: Tokenizer, width: int, tokens: IO[bytes], ledger: IO[bytes], saved: Path
) -> Counter[str]:
    """Appends the tokens and each document's entry. Returns the counts of what was skipped."""
    from tqdm import tqdm

    done, notes = restore(saved, [tokens, ledger])
    if done:
        cache.say(f"{cfg.data}: going on from an interrupted preparation; files done: {done:,}")
    files = islice(sources.read(cfg, notes), done, None)

    def until_next_save(first: Iterator[Chunk]) -> Iterator[Chunk]:
        nonlocal done
        deadline = time.monotonic() + SAVE_SECONDS
        for file in chain([first], files):
            yield from file
            done += 1
            if time.monotonic() >= deadline:
                return

    kept, limit = tokens.tell() // width, cfg.max_tokens or None
    room, checksum, length = max(0, (limit or math.inf) - kept), 0, 0
    with tqdm(initial=kept, total=limit, unit="tok", unit_scale=True, disable=None) as bar:
        while room and (first := next(files, None)):
            for chunk, ids, begin, split in encoded(until_next_save(first), cfg, tokenizer, width):
                ids = ids if len(ids) <= room or split else ids[: int(room)]  # a pair stays whole
                tokens.write(ids.data)
                bar.update(len(ids))
                checksum = zlib.crc32(chunk.group.encode(errors="replace") or ids.data, checksum)
                length, room = length + len(ids), max(0, room - len(ids))
                if not chunk.more or not room:
                    ledger.write(ENTRY.pack(checksum % BUCKETS, length, begin, split))
                    checksum = length = 0
                if not room:
                    notes = Counter(chunk.notes)  # what was read ahead does not count
                    break
            save(saved, [tokens, ledger], done, notes)
    return notes


def save(path: Path, spools: list[IO[bytes]], done: int, notes: Counter[str]) -> None:
    for file in spools:
        file.flush()
        os.fsync(file.fileno())
    write_text(path, json.dumps([[file.tell() for file in spools], done, notes]))


def restore(path: Path, spools: list[IO[bytes]]) -> tuple[int, Counter[str]]:
    """Cuts the spools back to the last save. Returns the source files done, and their notes."""
    sizes, done, notes = [0, 0], 0, {}
    with suppress(FileNotFoundError, ValueError):
        saved = json.loads(path.read_bytes())
        if all(file.tell() >= size for file, size in zip(spools, saved[0])):  # else partly deleted
            sizes, done, notes = saved
    for file, size in zip(spools, sizes):
        file.truncate(size)
        file.seek(size)
    return done, Counter(notes)


def validation_shares(sizes: dict[int, int], fraction: float, whole: set[int]) -> dict[int, float]:
    """By bucket, the share that is held out. At most one document is cut, and none in `whole`."""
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
        rest = [bucket for bucket in order if bucket not in shares]
        if cuttable := [b for b in rest if b not in whole and sizes[b] >= missing]:
            shares[cuttable[0]] = missing / sizes[cuttable[0]]
        elif not shares:
            shares[min(rest, key=sizes.__getitem__)] = 1
    return shares
