import json
import os
import random
import subprocess
import sys
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from config import Config
from data import prepare, shards, sources, split, stdlib
from data.prepare import load, tokenizer_of
from data.tokenizer import Tokenizer
from errors import UserError

ROOT = Path(__file__).resolve().parents[1]
BYTES = Tokenizer("bytes")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOMASK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def random_texts(count, seed=0):
    rng = random.Random(seed)
    sizes = [50 + int(rng.lognormvariate(5, 1)) for _ in range(count)]
    return ["".join(rng.choices("abcdefg \n", k=size)) for size in sizes]


def documents(corpus):
    spans = pairwise(corpus.bounds.tolist())
    return [bytes(corpus.take(np.arange(a + 1, b)).tolist()).decode() for a, b in spans]


def sides(data, **settings):
    loaded = load(Config(data=str(data), **settings), BYTES)
    return documents(loaded.train), documents(loaded.val)


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["prepare", *map(str, arguments)])
    prepare.main()


@pytest.mark.parametrize("count", [2, 5, 11, 30, 200])
@pytest.mark.parametrize("seed", range(4))
def test_the_split_is_near_its_fraction_and_keeps_copies_together(tmp_path, count, seed):
    texts = random_texts(count, seed)
    texts += random.Random(seed).choices(texts, k=count)
    train, val = sides(jsonl(tmp_path / "a.jsonl", texts))
    assert not set(train) & set(val)
    assert sorted("".join(train + val)) == sorted("".join(texts))
    assert 0.074 < len("".join(val)) / len("".join(texts)) < 0.105


def test_many_documents_come_back_whole_and_in_order_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 10_000)
    monkeypatch.setattr(sources, "CHUNK_CHARS", 2000)
    texts = [*random_texts(300), "<|endoftext|> 日本語\x00"]
    train, val = sides(jsonl(tmp_path / "a.jsonl", texts))
    assert train == [text for text in texts if text not in val]
    assert val == [text for text in texts if text not in train]
    assert min(map(texts.index, val)) < 100 and max(map(texts.index, val)) > 200


@pytest.mark.parametrize("count", [1, 4])
def test_one_or_a_few_documents_give_their_end_as_nanogpt_does(tmp_path, monkeypatch, count):
    monkeypatch.setattr(sources, "CHUNK_CHARS", 16)
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 10)
    texts = random_texts(count)
    (tmp_path / "in").mkdir()
    for i, text in enumerate(texts):
        (tmp_path / "in" / f"{i}.txt").write_text(text)
    train, val = sides(tmp_path / "in")
    whole = "".join(texts)
    cut = int(len(whole) * 0.9)
    assert ("".join(train), "".join(val)) == (whole[:cut], whole[cut:])
    assert len(train + val) == count + 1


def test_val_data_and_eval_only_use_whole_sources(tmp_path):
    a, b = jsonl(tmp_path / "a.jsonl", ["one", "two"]), jsonl(tmp_path / "b.jsonl", ["three"])
    assert sides(a, val_data=b) == (["one", "two"], ["three"])
    assert sides(a, val_fraction=1, eval_only=True) == ([], ["one", "two"])


def test_val_split_validates_on_a_data_sets_own_split(tmp_path):
    (tmp_path / "set").mkdir()
    jsonl(tmp_path / "set" / "train.jsonl", ["one", "two"])
    jsonl(tmp_path / "set" / "validation.jsonl", ["three"])
    assert sides(tmp_path / "set", val_split="validation") == (["one", "two"], ["three"])


def test_max_tokens_stops_inside_a_document(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", ["abcd", "efgh", "ijkl"])
    assert sides(path, max_tokens=6, val_fraction=0.5) == (["abc"], ["d", "ef"])


def test_the_cache_serves_until_the_file_or_a_setting_changes(tmp_path, capsys):
    path = tmp_path / "a.txt"
    path.write_text("0123456789")
    assert sides(path) == sides(path, seed=1) == (["012345678"], ["9"])
    assert capsys.readouterr().err.count("validation tokens") == 1
    assert sides(path, val_fraction=0.5)[1] == ["56789"]
    before = path.stat()
    path.write_text("9876543210")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sides(path)[1] == ["0"]


def test_skipped_records_are_counted_on_stderr(tmp_path, capsys):
    sides(jsonl(tmp_path / "a.jsonl", ["some text", "", None]))
    printed = capsys.readouterr()
    assert "skipped for having no text: 2" in printed.err and not printed.out


def test_of_several_processes_one_prepares_and_none_imports_a_heavy_package(tmp_path):
    script = (
        "import sys; from data.prepare import *\n"
        "print(load(Config(data=sys.argv[1]), Tokenizer('bytes')).train.fingerprint)\n"
        "assert not {'torch', 'datasets', 'tiktoken', 'huggingface_hub'} & set(sys.modules)"
    )
    line = [sys.executable, "-c", script, jsonl(tmp_path / "a.jsonl", random_texts(2000))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen(line, cwd=ROOT, text=True, **pipes) for _ in range(3)]
    outputs, messages = zip(*(rank.communicate() for rank in ranks))
    assert [rank.returncode for rank in ranks] == [0, 0, 0], messages
    assert len(set(outputs)) == 1 and "".join(messages).count("validation tokens") == 1


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_stays_far_below_the_size_of_the_corpus(tmp_path, monkeypatch, name):
    monkeypatch.setattr(split, "CORES", 2)
    (tmp_path / name).write_text((json.dumps("word " * 2000) + "\n") * 6000)
    tracemalloc.start()
    try:
        corpus = load(Config(data=str(tmp_path / name)), BYTES).train
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6 and corpus.bounds[-1] > 50e6


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (None, {}, "no file or folder"),
        ("", {}, "holds no text"),
        ("\ufeff \n", {}, "holds no text"),
        ("a", {}, "too short to split"),
        ("fine", {"val_fraction": 0}, "nothing to validate on"),
        ("fine", {"val_fraction": 1}, "nothing to train on"),
        ("fine", {"val_data": "typo.txt"}, "no file or folder"),
        ("fine", {"val_split": "test"}, "needs a data set"),
        ("fine", {"encoding": "utf-9"}, "encoding=utf-9 is unknown"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(
    tmp_path, monkeypatch, cache, text, settings, message
):
    if text is not None:
        (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        sides(tmp_path / "a.txt", **settings)
    flags = [f"--{key}={value}" for key, value in settings.items()]
    with pytest.raises(UserError, match=message):
        command(monkeypatch, tmp_path / "a.txt", f"--out_dir={tmp_path}/out/deep", *flags)
    assert not list(cache.glob("*")) and not (tmp_path / "out").exists()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("0123456789")
    command(monkeypatch, tmp_path / "a.txt", f"--out_dir={tmp_path}/out")
    return tmp_path / "out"


def test_a_prepared_folder_can_move_and_remembers_its_tokenizer(folder):
    moved = folder.rename(folder.with_name("moved"))
    assert sides(moved) == (["012345678"], ["9"])
    assert load(Config(data=str(moved)), BYTES).byte_lengths.tolist() == [1] * 256 + [0]
    assert tokenizer_of(str(moved)) == tokenizer_of(str(moved / "val_000000.bin")) == "bytes"
    with pytest.raises(UserError, match="--tokenizer=bytes"):
        load(Config(data=str(moved)), Tokenizer("gpt2"))


def test_a_newer_format_is_refused(folder):
    (folder / "nanomask.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="format 2"):
        sides(folder)


def test_preparing_again_replaces_our_files_and_no_others(folder, monkeypatch):
    source = folder.with_name("a.txt")
    source.write_text("abcdefghij")
    (folder / "my_train.bin").write_text("mine")
    command(monkeypatch, source, f"--out_dir={folder}")
    assert sides(folder) == (["abcdefghi"], ["j"])
    (folder / "train_000001.bin").write_text("mine")
    with pytest.raises(UserError, match="in the way"):
        command(monkeypatch, source, f"--out_dir={folder}")
    assert (
        (folder / "my_train.bin").read_text() == (folder / "train_000001.bin").read_text() == "mine"
    )


def test_an_interrupted_preparation_is_never_taken_for_a_finished_one(folder, monkeypatch):
    source, rename = folder.with_name("a.txt"), Path.replace

    def interrupt(path, target):
        if path.name == "val_000000.bin":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt)
        with pytest.raises(KeyboardInterrupt):
            command(patch, source, f"--out_dir={folder}")
        with pytest.raises(KeyboardInterrupt):
            sides(source)
    with pytest.raises(UserError, match="interrupted"):
        sides(folder)
    command(monkeypatch, source, f"--out_dir={folder}")
    assert sides(folder) == sides(source) == (["012345678"], ["9"])


def test_a_large_vocabulary_gets_32_bit_shards_that_open_without_it(tmp_path, monkeypatch):
    import tiktoken

    ranks = {bytes([i]): 70_000 + i for i in range(256)}
    wide = tiktoken.Encoding(
        "wide", pat_str=".", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 80_000}
    )
    (tmp_path / "a.txt").write_text("abcd")
    with monkeypatch.context() as patch:
        patch.setattr(tiktoken, "list_encoding_names", lambda: ["wide"])
        patch.setattr(tiktoken, "get_encoding", {"wide": wide}.get)
        command(patch, tmp_path / "a.txt", f"--out_dir={tmp_path}/out", "--tokenizer=wide")
    assert np.fromfile(tmp_path / "out/train_000000.bin", "<i4", 3).tolist() == [20240801, 7, 4]
    data = load(Config(data=str(tmp_path / "out")), Tokenizer("wide"))
    assert data.train.take(np.arange(5)).tolist() == [80_000, 70_097, 70_098, 70_099, 80_000]
    assert data.byte_lengths.sum() == 256


@pytest.mark.parametrize("name", ["{}.bin", "fineweb_{}_000001.bin", "pre_train_{}.bin"])
def test_foreign_shards_train_as_they_are(tmp_path, name):
    for side, tokens in (("train", [5, 50256, 6]), ("val", [7])):
        header = (
            b"" if name == "{}.bin" else np.array([20240520, 1, len(tokens)] + [0] * 253, "<i4")
        )
        (tmp_path / name.format(side)).write_bytes(bytes(header) + bytes(np.array(tokens, "<u2")))
    train, val = (str(tmp_path / name.format(side)) for side in ("train", "val"))
    assert tokenizer_of(str(tmp_path)) == tokenizer_of(train) == "gpt2"
    for cfg in (Config(data=str(tmp_path)), Config(data=train, val_data=val)):
        data = load(cfg, Tokenizer("gpt2"))
        assert data.train.take(np.arange(5)).tolist() == [50256, 5, 50256, 6, 50256]
        assert data.val.take(np.arange(3)).tolist() == [50256, 7, 50256]
        assert data.byte_lengths is None
    with pytest.raises(UserError, match="--val_data"):
        load(Config(data=train), Tokenizer("gpt2"))
    (tmp_path / "meta.pkl").write_bytes(b"never read")
    assert tokenizer_of(str(tmp_path)) is None
    with pytest.raises(UserError, match="character vocabulary"):
        sides(tmp_path)


def test_the_built_in_corpus_is_short_functions_split_by_module():
    train, val = sides("stdlib")
    modules = dict(stdlib.functions())
    assert sorted(train + val) == sorted(modules)
    assert not {modules[text] for text in train} & {modules[text] for text in val}
    assert all(text.startswith(("def ", "async def ", "@")) for text in modules)
    sizes = [len(text) for text in modules]
    assert sum(sizes) > 3e6 and np.median(sizes) < 300
    assert len("".join(val)) / sum(sizes) == pytest.approx(0.1, abs=0.01)
