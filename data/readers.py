"""One file, local or on the hub, read as what it is, or refused with the cause."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from config import Config
from data import folders, shards, tables
from data.chunks import Chunk
from data.vocabulary import EOT_TEXT
from system.errors import UserError

CHUNK_CHARS = 1 << 18
LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)  # no tiktoken pattern joins across it
# At the start or the end of a line. Inside one it is text, as where a program quotes it.
SEPARATOR = re.compile(rf"\n?(?:{re.escape(EOT_TEXT)} *$|^{re.escape(EOT_TEXT)})\n?", re.MULTILINE)
POINTERS = {  # by how a file begins
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the files with `git lfs pull`",
    rb"[./]*(git/)?annex/objects/": "is a git-annex pointer; fetch the files with `git annex get`",
}
NOT_TEXT = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "is compressed; give it its format's ending",
    rb"PK\x03\x04|%PDF-|\{\\rtf|.{257}ustar": "is an archive or a document; extract its text",
    rb"PAR1.{0,64}\x00|ARROW1|\xff\xff\xff\xff": "is a table; end its name with .parquet or .arrow",
}
RECORD = re.compile(r'\s*\[?\s*\{\s*"')
WEB_PAGE = re.compile(r"\s*<!doctype html", re.IGNORECASE)


def read_file(path: str, cfg: Config, notes: Counter[str]) -> Iterator[Chunk]:
    kind = folders.kind(path)
    if kind == "archive":
        raise UserError(f"{path}: its format is not read; unpack it, or save it as text or a table")
    if kind == "tokens":
        shard, step = shards.open_shard(Path(path)), shards.BLOCK_TOKENS
        for at in range(0, shard.length, step):
            yield Chunk(ids=shard.read(at, step), more=at + step < shard.length)
        return
    with opened(path) as raw:
        if kind == "arrow":
            yield from tables.arrow_chunks(raw, cfg, notes, path)
            return
        refuse(path, raw.peek(), NOT_TEXT)
        try:
            encoding = "utf-8-sig" if codecs.lookup(cfg.encoding).name == "utf-8" else cfg.encoding
            kind = checked_kind(path, kind, raw.peek()[:8192].decode(encoding, "ignore"), cfg)
            file = io.TextIOWrapper(raw, encoding)
            if kind == "json":
                yield from tables.json_chunks(file, cfg, notes, path)
            elif kind == "csv":
                yield from tables.csv_chunks(file, cfg, notes, path)
            else:
                for chunk in plain_text(file, cfg.document):
                    if EOT_TEXT in chunk.text:
                        notes[f"{EOT_TEXT} inside a line, read as text"] += chunk.text.count(
                            EOT_TEXT
                        )
                    yield chunk
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {cfg.encoding} text; if it is text, name its encoding, such as "
                "--encoding=cp1252 or --encoding=utf-16"
            ) from error
        except LookupError as error:
            raise UserError(f"encoding={cfg.encoding} is unknown; try utf-16 or cp1252") from error


@contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    """Its bytes, decompressed."""
    packing = "".join(folders.COMPRESSED.findall(path.lower()))
    with ExitStack() as stack:
        try:
            if "://" in path:
                import fsspec

                file: Any = stack.enter_context(fsspec.open(path, expand=False))
            else:
                file = stack.enter_context(open(path, "rb", buffering=0))
            file = io.BufferedReader(file)
            refuse(path, file.peek(), POINTERS)
            if packing.startswith("zst"):
                import pyarrow

                file = pyarrow.input_stream(file, compression="zstd")
            elif packing:
                file = {"gz": gzip, "bz2": bz2, "xz": lzma}[packing].open(file)
            yield io.BufferedReader(file) if packing else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            what = f"is not a whole {packing} file" if packing else "could not be read"
            raise UserError(f"{path} {what} ({error}); fetch or copy it again") from error


def refuse(path: str, start: bytes, faults: dict[bytes, str]) -> None:
    if re.match(b"|".join(faults), start, re.DOTALL):  # in one call, as files may be many
        fault = next(faults[sign] for sign in faults if re.match(sign, start, re.DOTALL))
        raise UserError(f"{path} {fault}")


def checked_kind(path: str, kind: str, start: str, cfg: Config) -> str:
    """A name that promises nothing, or only text, may hide a table."""
    if "\0" in start:
        raise UnicodeError
    if WEB_PAGE.match(start) and folders.ending(path) in (
        "txt",
        "text",
        "json",
        "jsonl",
        "csv",
        "",
    ):
        raise UserError(f"{path} is a web page; download the raw file, or end its name with .html")
    if kind in ("", "other", "text"):
        keys = re.findall(r'"([^"\n]+)"\s*:', start) if RECORD.match(start) else []
        are_records = cfg.document == "file" and '}\n{"' in start.replace("\r", "")
        if keys and (kind != "text" or are_records or tables.has_columns(keys, cfg)):
            return "json"
        top, _, rest = start.partition("\n")
        delimiter = max(",;\t|", key=top.count)
        header = [name.strip('"\r') for name in top.split(delimiter)]
        if " " not in top and 0 < top.count(delimiter) <= rest.partition("\n")[0].count(delimiter):
            return "csv" if tables.has_columns(header, cfg) else kind
    return kind


def plain_text(file: IO[str], document: str) -> Iterator[Chunk]:
    if document != "file":
        runs = ("".join(lines) for blank, lines in groupby(file, str.isspace) if not blank)
        for text in file if document == "line" else runs:
            parts = filter(None, SEPARATOR.split(text)) if EOT_TEXT in text else [text]
            yield from (Chunk(part.removesuffix("\n")) for part in parts)
        return
    text, separated = "", False
    while block := file.read(CHUNK_CHARS // 2) + file.readline(CHUNK_CHARS // 2):
        if len(text) > CHUNK_CHARS // 2:
            cut = word.end() if (word := LAST_WORD_END.match(text)) else len(text) - 1
            yield Chunk(text[:cut], more=True)
            text = text[cut:]
        text += block
        if EOT_TEXT in text:
            *whole, text = SEPARATOR.split(text)
            separated = separated or bool(whole)
            yield from map(Chunk, filter(None, whole))
    if text or not separated:
        yield Chunk(text)
