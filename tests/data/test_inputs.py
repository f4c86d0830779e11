"""A file is read as what it is, or refused with the cause."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import sys
import tarfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run

from config import Config
from data import cache, prepare, readers, shards
from store.settings import resolve
from system.errors import UserError

RNG, EOT = random.Random(0), "<|endoftext|>"
WORDS = ["red", "kite", "over", "the", "hill", "sees", "a", "mouse"]
TEXTS = [" ".join(RNG.choices(WORDS, k=RNG.randint(5, 30))) + "." for _ in range(60)]
IDS = [RNG.choices(range(300, 40000), k=RNG.randint(5, 30)) for _ in range(60)]
STREAM = np.array([token for ids in IDS for token in [*ids, 50256]])
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
TSV = "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(TEXTS))
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "7" * 64 + "\nsize 99\n"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def loaded(data, **settings):
    cfg, start = resolve({"data": data} | settings)
    return prepare.load(cfg, start.tokenizer(cfg))


def ids(data, **settings):
    """The documents of both sides, sorted."""
    found = loaded(data, **settings)
    sides = found.train, found.val
    return sorted(c.read(a + 1, b).tolist() for c in sides for a, b in pairwise(c.bounds.tolist()))


def texts(data, **settings):
    whole = {"val_fraction": 1.0, "eval_only": True, "init_from": ""}
    cfg = Config(data=data, **whole | settings)
    val = prepare.load(cfg, prepare.Tokenizer("bytes")).val
    return [bytes(val.read(a + 1, b).tolist()).decode() for a, b in pairwise(val.bounds.tolist())]


@pytest.mark.parametrize("form", ["{}\n@\n", "{}\r\n@ \r\n", "{}@\n", "@{}\n", "@\n{}\n"])
@pytest.mark.parametrize("document", ["file", "line", "paragraph"])
def test_end_of_text_lines_part_documents(form, document, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_CHARS", 400)
    write("a.txt", "".join(form.replace("@", EOT).format(text) for text in TEXTS))
    assert [text.rstrip("\n") for text in texts("a.txt", document=document)] == TEXTS


def test_long_documents_keep_a_quoted_end_of_text(monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_CHARS", 64)
    long = f'{" ".join(TEXTS)} x = "{EOT}" {TEXTS[0]}'
    assert texts(write("a.txt", f"{long}\n{EOT}\n{long}")) == [long, long]


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (
            "a.jsonl.zst",
            lambda x: 2 * pa.compress(b"", "zstd", True) + pa.compress(x, "zstd", True),
        ),
        ("a.jsonl.xz", lzma.compress),
        ("a.JSON.bz2", bz2.compress),
        ("a.jsonlines", bytes),
        ("a.jsonl.00", bytes),
        ("a.jsonl-00000-of-00002.gz", gzip.compress),
        ("a.txt", bytes),
        ("excel.txt", lambda _: TSV),
    ],
)
def test_records_are_read_under_any_packing_and_a_readme_is_not_data(name, pack):
    write("in/README.md", "About this corpus")
    assert texts(write(f"in/{name}", pack(JSONL))) == TEXTS
    assert texts("in") == ["About this corpus"] * name.endswith(".txt") + TEXTS
    assert texts(write("dump", JSONL)) == TEXTS


def tarred():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        archive.add(write("inner.txt", TEXTS[0]))
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", lambda: POINTER, "git lfs pull"),
        ("a.parquet", lambda: POINTER, "git lfs pull"),
        ("a.jsonl.gz", lambda: POINTER, "git lfs pull"),
        ("train.bin", lambda: POINTER, "git lfs pull"),
        ("a.txt", lambda: "/annex/objects/SHA256E-s9--77.txt\n", "git annex get"),
        ("a.txt", lambda: gzip.compress(JSONL), "is compressed"),
        ("a.txt", tarred, "is an archive"),
        ("a.txt.gz", lambda: gzip.compress(tarred()), "is an archive"),
        ("a.txt", lambda: "\n\n<!DOCTYPE html><p>Sign in</p>", "is a web page"),
        ("a.txt", lambda: "no mark".encode("utf-16-le"), "--encoding"),
        ("a.jsonl.zst", lambda: pa.compress(JSONL, "zstd", True)[:-9], "not a whole zst"),
        ("train.bin", lambda: JSONL, "is not a token shard"),
        ("train.bin", lambda: pickle.dumps(IDS), "is not a token shard"),
        ("train.bin", lambda: STREAM.astype("u4").tobytes()[:-2], "tokens of 32 bits"),
        ("train.bin", lambda: (STREAM + 20000).astype("u4").tobytes(), "read as uint32"),
        ("train.bin", lambda: (STREAM + 66000).astype("u4").tobytes(), "read as uint32"),
    ],
)
def test_what_is_not_the_data_is_refused_with_the_cause(name, content, cause):
    write("in/val.bin" if name == "train.bin" else "in/README.md", "\x01\x02")
    write(f"in/{name}", content())
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        loaded("in", tokenizer="gpt2" if name == "train.bin" else "bytes")


@pytest.mark.parametrize(
    "others",
    [
        [],
        ["LICENSE.txt", "wiki_00"],
        ["loader.py"],
        ["loader.py", "utils.py"],
        ["all.tar", "notes.txt"],
        ["tar.pdf", "notes.txt"],
        ["loader.py", "README_zh.md", "CONTRIBUTING.md"],
    ],
)
def test_a_readme_is_never_all_that_was_found(others):
    for name in ["README.md", *others]:
        write(
            f"in/{name}",
            "class A(datasets.GeneratorBasedBuilder): ...\n" * (9 + 90 * ("tar" in name)),
        )
    with pytest.raises(UserError, match="in has no data that is read"):
        loaded("in")


def test_a_folder_of_source_code_is_read_and_a_script_beside_data_is_not(capsys):
    for i, name in enumerate(["README.md", "a.py", "lib/b.c", "lib/c.rs"]):
        write(f"in/{name}", TEXTS[i])
    write("in/package.json", "{}")
    assert texts("in") == TEXTS[:4]
    write("in/data.json", JSONL)
    assert texts("in") == TEXTS
    assert "skipped for their ending '.py': 1" in capsys.readouterr().err


def test_what_was_skipped_is_said_at_every_start(capsys):
    write("in/a.jsonl", JSONL + b"{}\n"), write("in/b.png", "x")
    for _ in range(2):
        cache.say_once.cache_clear()
        loaded("in")
        said = capsys.readouterr().err
        assert "ending '.png': 1" in said and "having no text: 1" in said
    assert "validation tokens" not in said  # it came from the cache


@pytest.mark.parametrize("dtype", ["u2", "u4", "i4", "i8"])
@pytest.mark.parametrize("name", ["{}.bin", "web_{}_000000.bin", "web_{}_000000.npy"])
def test_token_files_of_any_width_give_their_tokens(dtype, name, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 50)
    cut, save = (
        sum(len(x) + 1 for x in IDS[:50]),
        np.save if "npy" in name else lambda p, x: x.tofile(p),
    )
    for side, tokens in (("train", STREAM[:cut]), ("val", STREAM[cut:]), ("all", STREAM)):
        save(
            write(f"{'one' if side == 'all' else 'in'}/{name.format(side)}", ""),
            tokens.astype(dtype),
        )
    np.save("in/train_attention_mask.npy", np.ones(9, int))
    assert ids("in") == sorted(IDS)
    os.remove("in/train_attention_mask.npy")
    assert ids("in") == ids("in/*") == ids("in/*train*", val_data="in/*val*") == sorted(IDS)
    assert ids("one") == ids(f"one/{name.format('all')}") == sorted(IDS)


def test_columns_of_ids_are_read_without_their_padding():
    pq.write_table(pa.table({"input_ids": [[*x, 50256] for x in IDS]}), "a.parquet")
    rows = ({"input_ids": [0, 0, *x], "attention_mask": [0, 0] + [1] * len(x)} for x in IDS)
    write("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert ids("a.parquet") == ids("a.jsonl", tokenizer="gpt2") == sorted(IDS)
    with pytest.raises(UserError, match="--tokenizer is not the one"):  # nothing shows whose
        loaded("a.jsonl")


def test_save_to_disk_folders_are_read_by_split_without_their_caches():
    from datasets import Dataset, DatasetDict, load_from_disk

    parts = {"train": TEXTS[:50], "test": TEXTS[50:]}
    DatasetDict({k: Dataset.from_dict({"text": v}) for k, v in parts.items()}).save_to_disk("set")
    load_from_disk("set").map(lambda row: {"text": "cached"})
    assert texts("set") == texts("set/train") == TEXTS[:50]
    assert texts("set", val_split="test") == TEXTS[50:]


def test_a_pattern_takes_just_its_files():
    for name, text in zip(["a/1.log", "a/b/2.log", "a/3.txt"], TEXTS):
        write(name, text)
    assert texts("a/**/*.log") == TEXTS[:2] and texts("a/*.log") == TEXTS[:1]
    with pytest.raises(UserError, match="no file or folder"):
        texts("a/*.jsonl")


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_stray_quote_merges_no_rows(name, delimiter):
    cells = [*TEXTS[:3], '"it opens', TEXTS[4], 'a nail of 2"', *TEXTS[6:]]
    write(name, "\n".join(f"{i}{delimiter}{x}" for i, x in [("id", "text"), *enumerate(cells)]))
    with pytest.raises(UserError, match="line 5: .*--quotes=false"):
        texts(name)
    assert texts(name, quotes=False) == cells and len(texts(name, quotes=True)) == 58


def test_a_data_set_folder_is_read_as_any_other_file():
    card = "---\nconfigs:\n- config_name: default\n  data_files: {}\n---\n"
    write("a/README.md", card.format("x.csv")), write("a/x.csv", "text\nNA\nnull\n007\n")
    write("b/README.md", card.format("x.txt")), write("b/x.txt", "one\ntwo\n\nthree")
    assert texts("a") == ["NA", "null", "007"]
    assert texts("b", document="paragraph") == ["one\ntwo", "three"]


def test_copies_are_never_cut():
    write("a.txt", "the same line again\n" * 300)
    with pytest.raises(UserError, match="copies of one document"):
        loaded("a.txt", document="line")
    write("a.txt", "the same line again\nand another\n" * 300)
    assert len({tuple(x) for x in ids("a.txt", document="line")}) == 2


def test_each_file_is_read_once_and_no_fifo():
    write("in/a.txt", "one"), write("elsewhere/b.txt", "two")
    for name, target in {"again.txt": "a.txt", "loop": ".", "out": "../elsewhere"}.items():
        os.symlink(target, f"in/{name}")
    os.mkfifo("in/pipe.txt")
    assert texts("in") == ["one", "two"]


def test_runs_are_not_data(tiny):
    write("a.jsonl", JSONL)
    before = loaded(".").train.fingerprint
    for folder in ("out/run", "."):
        run(tiny, folder, data=".", max_iters=1)
    write("out/results.csv", "arm,val_loss\na,1\n"), write("out/loss.png", "")
    assert loaded(".").train.fingerprint == loaded("**/*.jsonl").train.fingerprint == before


def test_text_added_to_a_folder_that_was_prepared_into_itself_is_noticed(monkeypatch):
    write("books/a.jsonl", JSONL)
    monkeypatch.setattr(sys, "argv", ["prepare", "books", "--out_dir=books"])
    prepare.main()
    assert len(ids("books")) == 60
    write("books/b.txt", "one more")
    with pytest.raises(UserError, match="has changed since it was prepared"):
        loaded("books")
    prepare.main()
    assert len(ids("books")) == 61
