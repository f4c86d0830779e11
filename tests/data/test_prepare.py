import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from config import Config
from data import deal, encoding, hub, prepare, readers, shards, stdlib, tables
from data.prepare import load
from data.tokenizer import Tokenizer
from system.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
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


def tokenizer_of(data):
    return prepare.tokenizer_of(Config(data=data))


def documents(corpus):
    spans = pairwise(corpus.bounds.tolist())
    return [bytes(corpus.take(np.arange(a + 1, b)).tolist()).decode() for a, b in spans]


def sides(data, **settings):
    loaded = load(Config(data=str(data), **settings), BYTES)
    return documents(loaded.train), documents(loaded.val)


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["prepare", *map(str, arguments)])
    sys.argv.insert(1, "--tokenizer=bytes")  # so that it does not look for ids first
    prepare.main()


@pytest.mark.parametrize("count", [2, 5, 11, 30, 200])
@pytest.mark.parametrize("seed", range(4))
def test_the_split_is_near_its_fraction_and_keeps_copies_together(tmp_path, count, seed):
    texts = random_texts(count, seed)
    texts += random.Random(seed).choices(texts, k=count)
    train, val = sides(jsonl(tmp_path / "a.jsonl", texts))
    assert not set(train) & set(val)
    assert sorted("".join(train + val)) == sorted("".join(texts))
    assert len(train + val) <= len(texts) + 1  # at most one is cut
    assert count < 11 or 0.074 < len("".join(val)) / len("".join(texts)) < 0.105


def test_many_documents_come_back_whole_and_in_order_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 10_000)
    monkeypatch.setattr(readers, "CHUNK_CHARS", 2000)
    texts = [*random_texts(300), "<|endoftext|> 日本語\x00"]
    train, val = sides(jsonl(tmp_path / "a.jsonl", texts))
    assert train == [text for text in texts if text not in val]
    assert val == [text for text in texts if text not in train]
    assert min(map(texts.index, val)) < 100 and max(map(texts.index, val)) > 200


@pytest.mark.parametrize("count", [1, 4])
def test_one_or_a_few_documents_give_their_end_as_nanogpt_does(tmp_path, monkeypatch, count):
    monkeypatch.setattr(readers, "CHUNK_CHARS", 16)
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
    monkeypatch.setattr(encoding, "CORES", 2)
    (tmp_path / name).write_text("".join(f'"{i}{" word" * 2000}"\n' for i in range(6000)))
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
    (folder / "nanomask.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="format 3"):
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


def test_a_large_vocabulary_gets_32_bit_shards(tmp_path, monkeypatch):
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
        data = load(Config(data=str(tmp_path / "out")), Tokenizer("wide"))
    assert np.fromfile(tmp_path / "out/train_000000.bin", "<i4", 3).tolist() == [20240801, 7, 4]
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


def test_packages_give_their_functions_without_being_imported(tmp_path, monkeypatch, capsys):
    short, method = "def one():\n    return 1\n", "def two(self):\n    return 2\n"
    long, too_long = (f"def f():\n    return '{'x' * size}'\n" for size in (8000, 8200))
    (tmp_path / "mine/tests").mkdir(parents=True)
    (tmp_path / "mine/__init__.py").write_text("raise SystemExit\n" + short + long + too_long)
    (tmp_path / "mine/broken.py").write_text("print 'old'")
    (tmp_path / "mine/tests/test_a.py").write_text("def test(): pass")
    (tmp_path / "alone.py").write_text("class A:\n    def two(self):\n        return 2\n" + short)
    monkeypatch.syspath_prepend(tmp_path)
    whole = {"val_fraction": 1, "eval_only": True}
    assert sides("package:mine,alone", **whole)[1] == [short, long, method]
    assert "cannot parse them: 1" in capsys.readouterr().err
    (tmp_path / "alone.py").write_text("")
    assert sides("package:mine,alone", **whole)[1] == [short, long]
    for name in ("no_such_package", "mine.broken", ""):
        with pytest.raises(UserError, match=f"package:{name} is not an installed"):
            sides(f"package:{name}")


@pytest.fixture
def six_files(tmp_path, monkeypatch):
    """A folder whose files each hold a blank record. Progress is saved after every file."""
    monkeypatch.setattr(deal, "SAVE_SECONDS", 0)
    monkeypatch.setattr(readers, "CHUNK_CHARS", 500)
    monkeypatch.setattr(encoding, "CORES", 1)
    (tmp_path / "in").mkdir()
    for i in range(6):
        jsonl(tmp_path / f"in/train-{i}.jsonl", ["", f"file {i}", *random_texts(20, i), f"end {i}"])
    (tmp_path / "in/picture.png").touch()
    return tmp_path / "in"


def interrupt(monkeypatch, action, at="end 3"):
    """Runs `action` until the reader meets the text `at`."""
    as_text = tables.as_text

    def failing(value, where):
        if value == at:
            raise KeyboardInterrupt
        return as_text(value, where)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tables, "as_text", failing)
        action()


def files_read(monkeypatch):
    as_text, numbers = tables.as_text, []

    def watching(value, where):
        if value.startswith("file "):
            numbers.append(int(value[5:]))
        return as_text(value, where)

    monkeypatch.setattr(tables, "as_text", watching)
    return numbers


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def counts(capsys):
    prepare.cache.say_once.cache_clear()
    return [line for line in capsys.readouterr().err.splitlines() if "skipped" in line]


@pytest.mark.parametrize("flag", ["--max_tokens=0", "--max_tokens=26000", "--val_split=train"])
def test_an_interrupted_preparation_goes_on_to_the_same_shards_and_counts(
    six_files, tmp_path, monkeypatch, capsys, flag
):
    with monkeypatch.context() as patch:
        patch.setattr(deal, "SAVE_SECONDS", 1000)
        command(patch, six_files, "--out_dir=whole", flag)
    expected = counts(capsys)
    interrupt(monkeypatch, lambda: command(monkeypatch, six_files, "--out_dir=out", flag))
    read = files_read(monkeypatch)
    command(monkeypatch, six_files, "--out_dir=out", flag)
    assert read[0] == 3
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert counts(capsys) == expected != []


def test_a_killed_preparation_goes_on_in_the_cache(six_files, monkeypatch):
    script = (
        "import os, sys; from data.prepare import *\n"
        "from data import deal, encoding, readers, tables\n"
        "deal.SAVE_SECONDS, encoding.CORES, readers.CHUNK_CHARS = 0, 1, 500\n"
        "tables.as_text = lambda text, _: os.kill(os.getpid(), 9) if text == 'end 3' else text\n"
        "load(Config(data=sys.argv[1]), Tokenizer('bytes'))"
    )
    killed = subprocess.run([sys.executable, "-c", script, six_files], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    command(monkeypatch, six_files, "--out_dir=whole")
    read = files_read(monkeypatch)
    assert sides(six_files) == sides("whole")
    assert read == [3, 4, 5]


@pytest.mark.parametrize("change", ["file", "setting", "spool"])
def test_a_change_after_an_interruption_starts_afresh(six_files, tmp_path, monkeypatch, change):
    interrupt(monkeypatch, lambda: command(monkeypatch, six_files, "--out_dir=out"))
    if change == "file":
        jsonl(six_files / "train-0.jsonl", ["file 0", "is new"])
    if change == "spool":
        next((tmp_path / "out").rglob("tokens")).unlink()
    flags = ["--val_fraction=0.2"] if change == "setting" else []
    command(monkeypatch, six_files, "--out_dir=whole", *flags)
    read = files_read(monkeypatch)
    command(monkeypatch, six_files, "--out_dir=out", *flags)
    assert read == [0, 1, 2, 3, 4, 5]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.fixture
def hub_text(six_files, monkeypatch):
    """The hub data set owner/text, which `datasets` reads from a local folder."""
    import datasets

    build = datasets.load_dataset_builder
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda _, x: build(str(six_files), x))
    monkeypatch.setattr(hub, "latest", lambda _: hub.Listing("first", ["README.md"]))
    return "owner/text"


@pytest.mark.parametrize(("revision", "first"), [("first", 3), ("second", 0)])
def test_a_hub_data_set_goes_on_unless_it_has_a_new_revision(
    hub_text, six_files, monkeypatch, revision, first
):
    expected = sides(six_files)
    interrupt(monkeypatch, lambda: sides(hub_text))
    monkeypatch.setattr(hub, "latest", lambda _: hub.Listing(revision, []))
    read = files_read(monkeypatch)
    assert sides(hub_text) == expected
    assert read == list(range(first, 6))


def test_max_tokens_stops_the_stream_and_its_cache_entry_needs_no_hub(hub_text, monkeypatch, cache):
    def offline(name):
        raise UserError("offline")

    monkeypatch.setattr(deal, "SAVE_SECONDS", 1000)
    read = files_read(monkeypatch)
    expected = sides(hub_text, max_tokens=1000)
    assert read == [0]
    monkeypatch.setattr(hub, "latest", offline)
    for listing in cache.glob("hub-*"):
        listing.unlink()
    assert tokenizer_of(hub_text) is None and sides(hub_text, max_tokens=1000) == expected


def test_tiny_files_are_not_synced_one_by_one(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for i in range(1000):
        (tmp_path / f"in/{i}.txt").write_text(f"text {i}")
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    assert sum(map(len, sides(tmp_path / "in"))) == 1000 and len(synced) < 50


@pytest.fixture
def shard_hub(tmp_path):
    """A loopback hub whose owner/shards has a validation shard and four of 10 training tokens."""

    def shard(token):
        header = np.array([20240520, 1, 10] + [0] * 253, "<i4")
        return header.tobytes() + np.array([50256] + [token] * 9, "<u2").tobytes()

    files = {f"web_train_{i:06d}.bin": shard(i) for i in (4, 3, 2, 1)}
    files["web_val_000000.bin"] = shard(0)
    state = SimpleNamespace(requests=[], refused=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.split("/")[-1]
            state.requests.append((self.command, name))
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": "owner/shards", "sha": "a" * 40, "siblings": siblings}
            body = files.get(name) or json.dumps(listing).encode()
            known = "/owner/shards" in self.path and name != state.refused
            self.send_response(200 if known else 403)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    def start(max_tokens, name="owner/shards"):
        script = (
            "import sys; from data.prepare import *\n"
            "cfg = Config(data=sys.argv[1], max_tokens=int(sys.argv[2]))\n"
            "with one_line_errors(): data = load(cfg, Tokenizer(tokenizer_of(cfg) or 'bytes'))\n"
            "print([side.take(side.bounds[:-1] + 1).tolist() for side in (data.train, data.val)])"
        )
        endpoint = f"http://127.0.0.1:{server.server_port}"
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}
        line = [sys.executable, "-c", script, name, str(max_tokens)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(line, cwd=ROOT, env=env, text=True, **pipes)

    state.start = start
    state.downloads = lambda: [n for how, n in state.requests if how == "GET" and n in files]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield state
        server.shutdown()


def test_ranks_download_once_the_hub_shards_that_cover_max_tokens_then_need_no_hub(shard_hub):
    ranks = [shard_hub.start(20) for _ in range(3)]
    assert [rank.communicate()[0] for rank in ranks] == ["[[1, 2], [0]]\n"] * 3
    expected = ["web_val_000000.bin", "web_train_000001.bin", "web_train_000002.bin"]
    assert shard_hub.downloads() == expected
    shard_hub.requests.clear()
    assert shard_hub.start(5).communicate()[0] == "[[1], [0]]\n"
    assert not shard_hub.requests


def test_a_failed_download_is_named_and_goes_on_from_that_shard(shard_hub):
    assert "error: owner/typo is not a file" in shard_hub.start(0, "owner/typo").communicate()[1]
    shard_hub.refused = "web_train_000003.bin"
    assert "error: web_train_000003.bin of owner/shards" in shard_hub.start(0).communicate()[1]
    shard_hub.refused, shard_hub.requests = None, []
    assert shard_hub.start(0).communicate()[0] == "[[1, 2, 3, 4], [0]]\n"
    assert shard_hub.downloads() == ["web_train_000003.bin", "web_train_000004.bin"]
