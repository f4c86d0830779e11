"""Nothing stored is overwritten or trusted blindly, and impossible sizes are refused."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, command, lines, run

import nanomask
from compare import compare
from model import GPT
from report.runs import StoredRun
from system.errors import UserError
from system.machine import STOP_SIGNALS

CHECKPOINT = "run/checkpoint.safetensors"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("*") if path.is_file()}


def zero(path, at, count):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(bytes(count))


def replace_in(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))


DAMAGE = {
    "has lost its checkpoint": lambda _: os.remove(CHECKPOINT),
    "is damaged in ": lambda _: zero(CHECKPOINT, 100_000, 60_000),
    "is damaged in its header": lambda _: replace_in(CHECKPOINT, b'"step\\": 6', b'"step\\": 5'),
    "is another run's": lambda tiny: shutil.copy(run(tiny, "b") / Path(CHECKPOINT).name, "run"),
    "holds no optimiser state": lambda _: shutil.copy("run/best.safetensors", CHECKPOINT),
    "metrics.jsonl, line 1 is damaged": lambda _: zero("run/metrics.jsonl", 5, 5),
    "metrics.jsonl, line 2 is": lambda _: replace_in("run/metrics.jsonl", b'"step": 2', b'"s": 2'),
    "no readable run.json": lambda _: Path("run/run.json").write_text("{}"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_run_is_refused_and_left_alone(tiny, message):
    run(tiny, "run")
    DAMAGE[message](tiny)
    before = contents("run")
    for steps in (6, 9):
        with pytest.raises(UserError, match=message):
            run(tiny, "run", max_iters=steps)
    assert contents("run") == before


def test_a_released_run_without_its_checkpoint_is_left_alone():
    shutil.copytree(ROOT / "tests/fixtures/format1", ".", dirs_exist_ok=True)
    os.remove(CHECKPOINT)
    with pytest.raises(UserError, match="has lost its checkpoint"):
        run({"data": "shards", "block_size": 32}, "run")


def failing_save(monkeypatch, *arguments, **settings):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("store.runs.RunFolder.save", lambda *_: (_ for _ in ()).throw(MemoryError))
        run(*arguments, **settings)


def test_a_run_that_failed_before_its_first_checkpoint_starts_again(tiny, monkeypatch):
    failing_save(monkeypatch, tiny, "run")
    assert_same_run(run(tiny, "run"), run(tiny, "whole"))


def test_an_extension_that_fails_before_its_first_save_changes_nothing(tiny, monkeypatch, capsys):
    before, best = lines(run(tiny, "run")), Path("run/best.safetensors").read_bytes()
    failing_save(monkeypatch, tiny, "run", max_iters=9)
    assert Path("run/best.safetensors").read_bytes() == best
    assert StoredRun(Path("run")).step == 6
    assert lines(run(tiny, "run")) == before and "is finished" in capsys.readouterr().err
    assert json.loads(Path("run/run.json").read_text())["experiment"]["extended_from"] == []
    assert nanomask.load(run(tiny, "run", max_iters=9) / "best.safetensors").progress == 1


def test_a_finished_runs_torn_last_line_is_restored(tiny):
    before, log = lines(run(tiny, "run")), Path("run/metrics.jsonl")
    os.truncate(log, log.stat().st_size - 20)
    assert not StoredRun(Path("run")).finished
    assert lines(run(tiny, "run")) == before and StoredRun(Path("run")).finished


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("index-*[0-9a-f]", lambda path: os.truncate(path, 32 + 8 * 5)),
        ("index-*[0-9a-f]", lambda path: os.truncate(path, 0)),
        ("corpus-*/train_*", os.remove),
        ("corpus-*/val_*", lambda path: zero(path, 1100, 20)),
        ("corpus-*/nanomask.json", lambda path: os.truncate(path, 9)),
        ("*-*.crc", lambda path: zero(path, 0, 2)),
    ],
)
def test_a_damaged_cache_is_rebuilt(tiny, monkeypatch, files, damage):
    monkeypatch.setenv("NANOMASK_CACHE", "cache")
    run(tiny, "first", max_iters=2)
    assert [
        damage(path)
        for path in Path("cache").glob(files)
        if path.suffix != ".crc" or "crc" in files
    ]
    assert_same_run(run(tiny, "second", max_iters=2), "first")


def test_a_damaged_prepared_folder_is_refused(tiny, monkeypatch):
    from data import prepare

    monkeypatch.setattr(sys, "argv", ["prepare", tiny["data"], "--out_dir=shards"])
    prepare.main()
    zero("shards/train_000000.bin", 1100, 20)
    with pytest.raises(UserError, match="train_000000.bin is damaged"):
        run(tiny, "run", data="shards")


def signalling(monkeypatch, number):
    loss = GPT.loss
    monkeypatch.setattr(GPT, "loss", lambda *a: (signal.raise_signal(number), loss(*a))[1])


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_every_signal_of_a_scheduler_saves_the_run(tiny, monkeypatch, number):
    signal.signal(number, signal.SIG_DFL)
    signalling(monkeypatch, number)
    with pytest.raises(SystemExit) as stop:
        run(tiny, "run")
    assert stop.value.code == 128 + number and nanomask.load("run").progress == 1 / 6


def test_a_hang_up_saves_with_the_terminal_gone_and_is_ignored_under_nohup(tiny, monkeypatch):
    signalling(monkeypatch, signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert lines(run(tiny, "nohup"))[-1]["step"] == 6
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with open("/dev/full", "wb", buffering=0) as gone, pytest.raises(SystemExit):
        monkeypatch.setattr(sys.stderr, "write", lambda text: text and gone.write(b"x"))
        run(tiny, "run")
    assert Path(CHECKPOINT).exists()


def test_ctrl_c_during_the_imports_shows_no_traceback():
    line = command("train.py")
    with subprocess.Popen([line[0], "-X", "importtime", *line[1:]], stderr=subprocess.PIPE) as p:
        next(text for text in p.stderr if b"torch" in text)
        p.send_signal(signal.SIGINT)
        assert b"Traceback" not in p.stderr.read() and p.wait() == -signal.SIGINT


@pytest.mark.parametrize(
    "size",
    [
        {"block_size": 10**9},
        {"block_size": 10**6, "n_layer": 900},
        {"n_embd": 10**6},
        {"n_layer": 10**9},
        {"mlp_width": 10**9},
        {"head_size": 10**9},
        {"window": 3 * 10**9},
        {"global_batch_size": 10**9},
        {"task_examples": 10**12},
        {"n_sinks": 3 * 10**9, "mask": "sinks"},
        {"seeds": 10**9},
    ],
    ids=str,
)
def test_an_impossible_size_is_refused_by_name_before_a_model_is_made(tiny, size, monkeypatch):
    monkeypatch.delattr(GPT, "__init__")
    with pytest.raises(UserError, match="{}={}".format(*next(iter(size.items())))):
        compare(tiny | size, []) if size.keys() & {"seeds", "n_embd"} else run(tiny | size, "run")
    assert not list(Path().iterdir())


def test_too_many_samples_are_refused_by_name(tiny):
    model = nanomask.load(run(tiny, "run", max_iters=1), block_size=2**17)
    for count in (10**9, 10**5):
        with pytest.raises(UserError, match=f"num_samples={count}"):
            next(model.stream("a", num_samples=count, max_new_tokens=10**5))
