"""The texts, pairs or chats in JSON, CSV and `datasets` tables."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from config import Config
from data import cache
from data.chunks import Chunk, chat, pair
from data.tokenizer import SURROGATE
from system.errors import UserError


def matches(names: Iterable[str], wanted: str) -> list[str]:
    """The exact name, or failing that the ones that differ in case or surrounding blanks."""
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().lower() == wanted.strip().lower()]


def choices(names: Iterable[str], cfg: Config) -> list[dict[str, str]]:
    """The ways to read a table with these columns, best first: a column's name for each role."""
    text = {"text": cfg.text_column}
    pairs = {"prompt": cfg.prompt_column or "prompt"}
    pairs["completion"] = cfg.completion_column or "completion"
    if cfg.prompt_column or cfg.completion_column:
        return [pairs]
    if cfg.messages_column:
        return [{"messages": cfg.messages_column}]
    if cfg.text_column != Config.text_column:
        return [text]
    ways = [text, pairs, {"messages": "messages"}]
    return [way for way in ways if all(matches(names, name) for name in way.values())] or [text]


def columns(names: Iterable[str], cfg: Config, where: object, hint: str = "") -> dict[str, str]:
    """The best way, with each name as the table spells it."""
    best, *others = choices(names, cfg)
    if others and "text" in best:
        cache.say(f"{where}: its text column is read, and not its {' and '.join(others[0])}")
    return {role: column(names, role, name, where, hint) for role, name in best.items()}


def column(names: Iterable[str], role: str, wanted: str, where: object, hint: str = "") -> str:
    found = matches(names, wanted)
    if len(found) != 1:
        pairs = " (or pairs with --prompt_column and --completion_column)" if role == "text" else ""
        raise UserError(
            f"{where} has {len(found) or 'no'} columns named {wanted!r} among "
            f"{list(names)!s:.200}; name one with --{role}_column{pairs}{hint}"
        )
    return found[0]


def chunks(cells: dict[str, Any], where: object) -> list[Chunk]:
    """Of one record, given by role. One that lacks a cell, or an answer, gives an empty text."""
    if "text" in cells:
        return [Chunk(as_text(cells["text"], where))]
    if "messages" in cells:
        return chat(cells["messages"] or [], where) or [Chunk("")]
    if None in cells.values():
        return [Chunk("")]
    if all(isinstance(value, list) for value in cells.values()):  # each a part of a chat
        return chat(cells["prompt"] + cells["completion"], where) or [Chunk("")]
    for role, value in cells.items():
        if not isinstance(value, str | int | float):
            raise UserError(f"{where}: {value!r:.60} is not text; set --{role}_column")
    prompt, answer = (x if isinstance(x, str) else json.dumps(x) for x in cells.values())
    return [pair(prompt, answer)]


def as_text(value: object, where: object) -> str:
    if value is not None and not isinstance(value, str):
        raise UserError(f"{where}: {value!r:.60} is not text; set --text_column to a text column")
    return value or ""


def json_chunks(file: IO[str], cfg: Config, notes: Counter[str], path: Path) -> Iterator[Chunk]:
    def cell(record: dict[str, Any], role: str, name: str, where: str) -> Any:
        return record[column(record, role, name, where)] if matches(record, name) else None

    records = json_records(file, path)
    first = list(islice(records, 100))
    names = {name: None for _, record in first if isinstance(record, dict) for name in record}
    wanted = choices(names, cfg)[0]
    if names:  # one spelling of each, since records may differ in that
        columns({name.strip().lower(): name for name in names}.values(), cfg, path)
    for where, record in chain(first, records):
        cells = {"text": record}
        if isinstance(record, dict):
            cells = {role: cell(record, role, name, where) for role, name in wanted.items()}
        for chunk in chunks(cells, where):
            try:
                chunk.text.encode()
            except UnicodeEncodeError:
                notes["records where U+FFFD replaced half a surrogate pair"] += 1
                chunk = chunk._replace(text=SURROGATE.sub("\ufffd", chunk.text))
            yield chunk


def json_records(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """A value on each line, or else one array or object that is laid out over the whole file."""
    # Numbers keep their spelling, and NaN is how pandas writes a missing value.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    started = False
    for number, line in enumerate(file, 1):
        bare = line.strip()
        whole = not started and (bare.startswith("[") or bare == "{")
        started = started or bool(bare)
        try:
            value = decoder.decode(line + file.read() if whole else bare or "null")
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {number + error.lineno - 1} is not JSON ({error.msg}); the file "
                "must hold one array of records, or a record on each line"
            ) from error
        if whole and isinstance(value, list):
            yield from ((f"{path}, record {i}", record) for i, record in enumerate(value, 1))
        else:
            yield f"{path}, line {number}", value


def csv_chunks(
    file: IO[str], cfg: Config, notes: Counter[str], path: Path, usual: str
) -> Iterator[Chunk]:
    csv.field_size_limit(2**31 - 1)
    lines = enumerate(islice(file, cfg.skip_rows, None), cfg.skip_rows)
    above, top = next(((n, line) for n, line in lines if line.strip()), (0, ""))
    if not top:
        return
    given = cfg.delimiter.replace("\\t", "\t")
    if len(given) > 1:
        raise UserError(f"delimiter={cfg.delimiter} must be one character, or \\t for a tab")

    def fit(delimiter: str) -> tuple[bool, int]:
        names = next(csv.reader([top], delimiter=delimiter, skipinitialspace=True))
        wanted = choices(names, cfg)[0].values()
        return all(matches(names, name) for name in wanted), len(names)

    delimiter = given or max(usual + ",;\t|", key=fit)
    spaced = delimiter + " " in top
    rows = csv.reader(chain([top], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        header = next(rows)
        hint = ", pass over a title with --skip_rows, or give the separator with --delimiter"
        wanted = columns(header, cfg, f"{path}, line {above + 1}", hint)
        for row in rows:
            if len(row) > len(header) and any(row):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            if len(row) < len(header) and any(row):
                notes["rows with fewer cells than the header"] += 1
            record = dict(zip(header, row))
            cells = {role: record.get(name) for role, name in wanted.items()}
            yield from chunks(cells, f"{path}, line {above + rows.line_num}")
    except csv.Error as error:
        raise UserError(
            f"{path}, line {above + rows.line_num}: {error}; put cells that hold {delimiter!r} or "
            "quotes in quotes and double the inner ones, or set --delimiter"
        ) from error


def dataset_files(cfg: Config, where: object, path: str, **how: Any) -> Iterator[Iterator[Chunk]]:
    """A stream for each file of a hub data set or a data set folder, or for a Parquet file."""
    import datasets

    def read(rows: Any, wanted: dict[str, str]) -> Iterator[Chunk]:
        with dataset_errors(where):
            for batch in rows.iter(batch_size=256):
                wanted = wanted or columns(batch, cfg, where)
                for values in zip(*(batch[name] for name in wanted.values())):
                    yield from chunks(dict(zip(wanted, values)), where)

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else local files cost a web request too
    with dataset_errors(where):
        rows = datasets.load_dataset(path, streaming=True, **how)
        wanted = columns(rows.column_names, cfg, where) if rows.column_names else {}
        if wanted:
            rows = rows.select_columns(list(set(wanted.values())))
        yield from (read(file, wanted) for file in single_files(rows))


def single_files(rows: Any) -> Iterator[Any]:
    """By halves, since each call of `shard` takes time for every file that `rows` has."""
    if rows.num_shards == 1:
        yield rows
    else:
        for half in range(2):
            yield from single_files(rows.shard(2, half, contiguous=True))


@contextmanager
def dataset_errors(where: object) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub, fsspec, Arrow and pandas each raise their own kinds
        raise UserError(
            f"{where} could not be read as a data set; check its name, --subset, --split and the "
            f"network: {error}"
        ) from error
