"""The text column of JSON, CSV and `datasets` tables. A record without text gives ""."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from config import Config
from data.tokenizer import SURROGATE
from system.errors import UserError


def matches(names: Iterable[str], wanted: str) -> list[str]:
    """The exact name, or failing that the ones that differ in case or surrounding blanks."""
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().lower() == wanted.strip().lower()]


def column(names: Iterable[str], cfg: Config, where: object, hint: str = "") -> str:
    found = matches(names, cfg.text_column)
    if len(found) != 1:
        raise UserError(
            f"{where} has {len(found) or 'no'} columns named {cfg.text_column!r} among "
            f"{list(names)!s:.200}; name one with --text_column{hint}"
        )
    return found[0]


def as_text(value: object, where: object) -> str:
    if value is not None and not isinstance(value, str):
        raise UserError(f"{where}: {value!r:.60} is not text; set --text_column to a text column")
    return value or ""


def json_texts(file: IO[str], cfg: Config, notes: Counter[str], path: Path) -> Iterator[str]:
    records = json_records(file, path)
    first = list(islice(records, 100))
    names = {name: None for _, record in first if isinstance(record, dict) for name in record}
    if names and not matches(names, cfg.text_column):
        column(names, cfg, path)  # raises, before a whole file is read for nothing
    for where, value in chain(first, records):
        if isinstance(value, dict):
            value = value[column(value, cfg, where)] if matches(value, cfg.text_column) else None
        text = as_text(value, where)
        try:
            text.encode()
        except UnicodeEncodeError:
            notes["records where U+FFFD replaced half a surrogate pair"] += 1
            text = SURROGATE.sub("\ufffd", text)
        yield text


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


def csv_texts(
    file: IO[str], cfg: Config, notes: Counter[str], path: Path, usual: str
) -> Iterator[str]:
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
        return bool(matches(names, cfg.text_column)), len(names)

    delimiter = given or max(usual + ",;\t|", key=fit)
    spaced = delimiter + " " in top
    rows = csv.reader(chain([top], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        header = next(rows)
        hint = ", pass over a title with --skip_rows, or give the separator with --delimiter"
        index = header.index(column(header, cfg, f"{path}, line {above + 1}", hint))
        for row in rows:
            if len(row) > len(header) and any(row):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            if len(row) < len(header) and any(row):
                notes["rows with fewer cells than the header"] += 1
            yield row[index] if index < len(row) else ""
    except csv.Error as error:
        raise UserError(
            f"{path}, line {above + rows.line_num}: {error}; put cells that hold {delimiter!r} or "
            "quotes in quotes and double the inner ones, or set --delimiter"
        ) from error


def dataset_files(cfg: Config, where: object, path: str, **how: Any) -> Iterator[Iterator[str]]:
    """A stream for each file of a hub data set or a data set folder, or for a Parquet file."""
    import datasets

    def texts(rows: Any) -> Iterator[str]:
        with dataset_errors(where):
            for batch in rows.iter(batch_size=256):
                yield from (as_text(value, where) for value in batch[column(batch, cfg, where)])

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else local files cost a web request too
    with dataset_errors(where):
        rows = datasets.load_dataset(path, streaming=True, **how)
        if rows.column_names:
            rows = rows.select_columns([column(rows.column_names, cfg, where)])
        yield from map(texts, single_files(rows))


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
