"""The texts, pairs, chats or token ids in JSON, CSV, Parquet and Arrow tables."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from config import Config
from data.chunks import Chunk, chat, pair
from data.folders import ending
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
    ids = {"ids": "input_ids"}
    ways = [text, pairs, {"messages": "messages"}, ids | {"real": "attention_mask"}, ids]
    return [way for way in ways if all(matches(names, name) for name in way.values())] or [text]


def has_columns(names: Iterable[str], cfg: Config) -> bool:
    return all(matches(names, name) for name in choices(names, cfg)[0].values())


def columns(
    names: Iterable[str], cfg: Config, notes: Counter[str], where: object, hint: str = ""
) -> dict[str, str]:
    """The best way, with each name as the table spells it."""
    best, *others = choices(names, cfg)
    if others and "text" in best:
        unread = " and ".join(others[0].values())
        notes[f"files whose text column is read, and not their {unread}"] += 1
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
    if "ids" in cells:
        try:  # in a CSV cell the list is JSON
            ids, *real = (json.loads(x) if isinstance(x, str) else x for x in cells.values())
            ids = np.array(ids, np.int64).reshape(len(ids))
            return [Chunk(ids=ids[np.array(real[0], np.int8) > 0] if real else ids)]
        except (ValueError, TypeError, IndexError, OverflowError):
            raise UserError(f"{where}: {cells['ids']!r:.60} is not a list of token ids") from None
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


def json_chunks(file: IO[str], cfg: Config, notes: Counter[str], path: str) -> Iterator[Chunk]:
    def cell(record: dict[str, Any], role: str, name: str, where: str) -> Any:
        return record[column(record, role, name, where)] if matches(record, name) else None

    records = json_records(file, path)
    first = list(islice(records, 100))
    names = {name: None for _, record in first if isinstance(record, dict) for name in record}
    wanted = choices(names, cfg)[0]
    if names:  # one spelling of each, since records may differ in that
        columns({name.strip().lower(): name for name in names}.values(), cfg, notes, path)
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


def json_records(file: IO[str], path: str) -> Iterator[tuple[str, Any]]:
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


def csv_chunks(file: IO[str], cfg: Config, notes: Counter[str], path: str) -> Iterator[Chunk]:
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
        return has_columns(names, cfg), len(names)

    def remembered(line: str) -> str:
        spanned.append(line)
        return line

    delimiter = given or max("\t,;|" if ending(path) == "tsv" else ",;\t|", key=fit)
    spanned: list[str] = []  # the lines of the row at hand
    rows = csv.reader(
        map(remembered, chain([top], file)),
        delimiter=delimiter,
        skipinitialspace=delimiter + " " in top,
        quoting=csv.QUOTE_NONE if cfg.quotes is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        header = next(rows)
        hint = ", pass over a title with --skip_rows, or give the separator with --delimiter"
        wanted = columns(header, cfg, notes, f"{path}, line {above + 1}", hint)
        spanned.clear()
        for row in rows:
            if cfg.quotes is None and look_like_rows(spanned, delimiter, len(header)):
                raise UserError(
                    f"{path}, line {above + rows.line_num - len(spanned) + 1}: a quote takes in "
                    f"{len(spanned)} lines that each look like a row; if quotes are plain text "
                    "here, pass --quotes=false, and if they enclose cells, --quotes=true"
                )
            spanned.clear()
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
            "quotes in quotes and double the inner ones, or set --delimiter or --quotes=false"
        ) from error


def look_like_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Text has commas, so there it takes a number at the start of every line too."""
    if len(lines) < 2 or width < 2:
        return False
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if delimiter == "\t":
        return all(len(row) == width for row in rows)
    return all(len(row) >= width and row[0].isdigit() for row in rows)


def arrow_chunks(file: Any, cfg: Config, notes: Counter[str], path: str) -> Iterator[Chunk]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if file.peek(4).startswith(b"PAR1"):
            table = parquet.ParquetFile(file)
            wanted = columns(table.schema_arrow.names, cfg, notes, path)
            batches = table.iter_batches(256, columns=sorted(set(wanted.values())))
        else:
            whole = pa.ipc.open_file(file) if file.peek(6).startswith(b"ARROW1") else None
            table = whole or pa.ipc.open_stream(file)
            wanted = columns(table.schema.names, cfg, notes, path)
            batches = map(whole.get_batch, range(whole.num_record_batches)) if whole else table
        for batch in batches:
            for values in zip(*(batch[name].to_pylist() for name in wanted.values())):
                yield from chunks(dict(zip(wanted, values)), path)
    except pa.ArrowException as error:
        raise UserError(f"{path} could not be read as a table ({error}); copy it again") from error
