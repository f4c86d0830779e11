import csv
import gzip
import io
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from config import Config
from data import readers, sources
from system.errors import UserError

TEXTS = ["Hello, world; again", "NA", "007", "2024-01-02", 'two\n"quoted" lines', "café\tau lait"]


def read(path, **settings):
    notes = Counter()
    files = sources.read(Config(data=str(path), **settings), notes)
    return [chunk.text for file in files for chunk in file], notes


def table(delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *enumerate(TEXTS)]
    )
    return file.getvalue()


FILES = {
    "a.csv": table(),
    "semicolons.CSV": table(";", ("id", " Text ")),
    "a.tsv": table("\t"),
    "x[1] *.jsonl": "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    "lines.json": "\n".join(json.dumps({"id": 1, "Text": t}) for t in TEXTS),
    "array.json": json.dumps([{"text": t} for t in TEXTS], indent=1),
    "strings.json": json.dumps(TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_tables_give_their_cells_unchanged_however_they_were_saved(tmp_path, name):
    windows = ("\ufeff" + FILES[name].replace("\n", "\r\n")).encode()
    for ending, data in [
        ("", FILES[name].encode()),
        ("", windows),
        (".gz", gzip.compress(windows)),
    ]:
        (tmp_path / (name + ending)).write_bytes(data)
        assert read(tmp_path / (name + ending)) == (TEXTS, {})


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("file", ["a\n b\n\n \nc\n"]),
        ("paragraph", ["a\n b", "c"]),
        ("line", ["a", " b", "c"]),
    ],
)
def test_a_windows_text_file_is_cut_as_the_setting_says(tmp_path, document, expected):
    (tmp_path / "a.txt").write_bytes("\ufeffa\r\n b\r\n\r\n \r\nc\r\n".encode())
    assert read(tmp_path / "a.txt", document=document)[0] == expected


def test_a_long_file_comes_in_bounded_chunks_that_end_between_words(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_CHARS", 32)
    text = "some words,  spaced\n unevenly " * 20
    (tmp_path / "a.txt").write_text(text)
    chunks, _ = read(tmp_path / "a.txt")
    assert "".join(chunks) == text and max(map(len, chunks)) <= 64
    assert all(not a[-1].isspace() and b[0] == " " for a, b in zip(chunks, chunks[1:]))


def test_whatever_is_skipped_or_changed_is_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"id": 1}\n\n{"text": null}\n{"text": NaN}\n{"text": 1.50}\n{"text": "a\\ud800"}\n'
    )
    (tmp_path / "b.csv").write_text("text,id\n,\nshort\n")
    (tmp_path / "c.png").write_bytes(b"\x89PNG")
    (tmp_path / ".hidden.txt").write_text("not data")
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "e.md").write_text("deep")
    texts, notes = read(tmp_path)
    assert texts == ["1.50", "a\ufffd", "short", "deep"]
    assert notes == {
        "records skipped for having no text": 5,
        "records where U+FFFD replaced half a surrogate pair": 1,
        "rows with fewer cells than the header": 1,
    }
    skipped = Counter()
    sources.files(Config(data=str(tmp_path)), skipped)
    assert skipped == {"files skipped for their ending '.png'": 1}


@pytest.mark.parametrize(
    ("name", "data", "mend"),
    [
        ("a.csv", b"My report\nid,text\n1,good\n", {"skip_rows": 1}),
        ("a.csv", b"id,body\n1,good\n", {"text_column": "body"}),
        ("a.jsonl", b'{"body": "good"}\n', {"text_column": "body"}),
        ("a.jsonl", b'{"text": ["x"], "body": "good"}\n', {"text_column": "body"}),
        ("a.txt", "good".encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", b"text\ngood, unquoted\n", {"delimiter": "\\t"}),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_setting_that_mends_it(tmp_path, name, data, mend):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*--{next(iter(mend))}"):
        read(tmp_path / name)
    assert read(tmp_path / name, **mend)[0] in (["good"], ["good, unquoted"])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.csv", b'text\nfine\n"never closed\n', "line 3"),
        ("a.csv", b"text,text\na,b\n", "2 columns named"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-5], "not a whole gz"),
        ("a.zip", b"PK", "is not read"),
        ("a.parquet", b"PAR1 cut short", "could not be read"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_parquet_is_read_even_where_its_name_looks_like_a_pattern(tmp_path):
    pq.write_table(pa.table({"id": range(7), "Text": [*TEXTS, None]}), tmp_path / "x[1].parquet")
    assert read(tmp_path / "x[1].parquet") == (TEXTS, {"records skipped for having no text": 1})


def test_a_data_set_folder_is_read_by_subset_and_split(tmp_path):
    card = "---\nconfigs:\n"
    for subset in ("small", "large"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "test"):
            pq.write_table(
                pa.table({"text": [subset + split]}), tmp_path / f"{subset}{split}.parquet"
            )
            card += f"  - split: {split}\n    path: {subset}{split}.parquet\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    assert read(tmp_path, subset="small")[0] == ["smalltrain"]
    assert read(tmp_path, subset="large", split="test")[0] == ["largetest"]
    with pytest.raises(UserError, match="--subset"):
        read(tmp_path)


@pytest.mark.parametrize(
    "name", ["input", "a.txt", "here/typo", "no/a.jsonl", "./a/b", "a/b/c", ""]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert sources.local("owner/data-set.v2") is None
    with pytest.raises(UserError, match="no file or folder"):
        sources.local(name)
