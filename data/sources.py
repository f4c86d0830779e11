"""What `--data` names, as a stream of text: files, folders, hub data sets, built-in corpora."""

import codecs
import glob
import gzip
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import IO

from config import Config
from data import cache, hub, stdlib, tables, tasks
from data.chunks import Chunk, pair
from system.errors import UserError
from system.source import digests

MANIFEST = "nanomask.json"  # describes a prepared folder
TASK = "task:"
JSON = (".json", ".jsonl", ".ndjson")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".txt", ".text", ".md", ".rst", ".parquet", *JSON, *DELIMITERS)
UNREADABLE = (".zip", ".tar", ".tgz", ".zst", ".bz2", ".xz", ".xlsx", ".pdf", ".npy", ".arrow")
CHUNK_CHARS = 1 << 18
LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)  # no tiktoken pattern joins across it


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def built_in(source: str) -> bool:
    return source == "stdlib" or source.startswith((stdlib.PACKAGE, TASK))


def on_hub(source: str) -> bool:
    return not built_in(source) and local(source) is None


def local(source: str) -> Path | None:
    """The file or folder that `source` names; None for built-in corpora and hub ids."""
    path = Path(os.path.expanduser(source))
    if built_in(source):
        return None
    if source and (path.is_file() or path.is_dir()):
        return path
    if hub.is_id(source) and suffix(path) not in (*SUFFIXES, *UNREADABLE, ".bin"):
        return None
    raise UserError(f"no file or folder {source!r}; a hub data set is named owner/name")


def files(path: Path) -> list[Path]:
    """The file itself, or a folder's files at any depth, hidden ones aside."""
    found = [path] if path.is_file() else []
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if name[0] != "." and name != MANIFEST]
    return sorted(found)


def identity(source: str) -> object:
    """Differs once the source's text may have changed."""
    if path := local(source):
        return cache.stamps(file for file in files(path) if file.exists())  # links may dangle
    if source.startswith(TASK):
        return source, digests("data/tasks.py", skipping=("system/", "config.py"))
    if source.startswith(stdlib.PACKAGE):
        return sys.version, cache.stamps(stdlib.modules(source))
    return (sys.version, str(stdlib.ROOT)) if source == "stdlib" else source


def read(cfg: Config, notes: Counter[str]) -> Iterator[Iterator[Chunk]]:
    """The documents of cfg.data, as a stream for each file, which is opened on first use.

    What is skipped or changed is counted in `notes`.
    """
    path = local(cfg.data)
    streams: Iterable[Iterator[Chunk]]
    if cfg.data.startswith(TASK):
        examples = tasks.examples(cfg.data.removeprefix(TASK), cfg, held_out=cfg.val_fraction == 1)
        streams = [(pair(prompt, answer) for prompt, answer in examples)]
    elif built_in(cfg.data):
        functions = stdlib.functions(cfg.data, notes)
        streams = [(Chunk(text, group=module) for text, module in functions)]
    elif path is None or (path.is_dir() and is_data_set(path, cfg)):
        name = str(path.resolve()) if path else cfg.data
        how = {"name": cfg.subset or None, "split": cfg.split}
        streams = tables.dataset_files(cfg, cfg.data, name, **how)
    else:
        streams = (read_file(file, cfg, notes, in_folder=file != path) for file in files(path))
    return (without_blanks(chunks, notes) for chunks in streams)


def without_blanks(chunks: Iterator[Chunk], notes: Counter[str]) -> Iterator[Chunk]:
    inside = False
    for chunk in chunks:
        if inside or chunk.more or chunk.prompt or (chunk.text and not chunk.text.isspace()):
            yield Chunk(*chunk[:3], dict(notes), chunk.prompt, inside or chunk.continues)
        else:
            notes["records skipped for having no text"] += 1
        inside = chunk.more


def is_data_set(folder: Path, cfg: Config) -> bool:
    if cfg.subset or cfg.val_split or cfg.split != "train":
        return True
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^(configs|dataset_info):", card.read_bytes()))


def read_file(path: Path, cfg: Config, notes: Counter[str], in_folder: bool) -> Iterator[Chunk]:
    kind = suffix(path)
    if in_folder and kind not in SUFFIXES:
        notes[f"files skipped for their ending {kind!r}"] += 1
        return
    if kind in UNREADABLE:
        raise UserError(f"{path}: {kind} is not read; give text, JSON, CSV or Parquet, or gzip it")
    if kind == ".parquet":
        name = glob.escape(str(path.absolute()))
        for chunks in tables.dataset_files(cfg, path, "parquet", data_files=name, split="train"):
            yield from chunks
        return
    try:
        with open_text(path, cfg.encoding) as file:
            if kind in JSON:
                yield from tables.json_chunks(file, cfg, notes, path)
            elif kind in DELIMITERS:
                yield from tables.csv_chunks(file, cfg, notes, path, DELIMITERS[kind])
            else:
                yield from plain_text(file, cfg.document)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {cfg.encoding} text; name its encoding, such as --encoding=cp1252 "
            "or --encoding=utf-16"
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}); copy it again") from error


def open_text(path: Path, encoding: str) -> IO[str]:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        if path.suffix.lower() == ".gz":
            return gzip.open(path, "rt", encoding=encoding)
        return path.open(encoding=encoding)
    except LookupError as error:
        raise UserError(f"encoding={encoding} is unknown; try utf-8, utf-16 or cp1252") from error


def plain_text(file: IO[str], document: str) -> Iterator[Chunk]:
    if document == "line":
        yield from (Chunk(line.removesuffix("\n")) for line in file)
    elif document == "paragraph":
        runs = ("".join(lines) for blank, lines in groupby(file, str.isspace) if not blank)
        yield from (Chunk(run.removesuffix("\n")) for run in runs)
    else:
        text = file.read(CHUNK_CHARS)
        while following := file.read(CHUNK_CHARS):
            word = LAST_WORD_END.match(text)
            cut = word.end() if word else len(text)
            yield Chunk(text[:cut], more=True)
            text = text[cut:] + following
        yield Chunk(text)
