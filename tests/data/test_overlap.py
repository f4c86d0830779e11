"""Held-out means held out: by content, for a run's own data and for that of its ancestors."""

import json
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import lines, run

import train
from config import Config
from data import cache, overlap, prepare
from data.heldout import HeldOut
from data.tokenizer import Tokenizer
from system.errors import UserError

BYTES = Tokenizer("bytes")
SCORING = {"eval_only": True, "device": "cpu"}


@pytest.fixture
def small(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NANOMASK_CACHE", str(tmp_path / "cache"))
    return tiny | {"max_iters": 1, "n_layer": 1, "eval_tokens": 0}


@pytest.fixture
def scored(monkeypatch):
    """The text of each piece that the latest run scored."""
    texts, validation = [], train.Validation

    def watching(*arguments):
        made = validation(*arguments)
        texts[:] = pieces(made.held_out)
        return made

    monkeypatch.setattr(train, "Validation", watching)
    return texts


def pieces(held_out):
    spans = (np.arange(p.start + 1, p.start + p.length + 1) for r in held_out.rows for p in r)
    return [bytes(t for t in held_out.corpus.take(span) if t < 256).decode() for span in spans]


def held_out(**settings):
    cfg = Config(eval_tokens=0, **settings)
    return HeldOut(prepare.load(cfg, BYTES), cfg)


def noise(count, size=40, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=size)) for _ in range(count)]


def write(path, texts):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def training_text(**settings):
    corpus = prepare.load(Config(**settings), BYTES).train
    return "".join(map(chr, corpus.take(np.arange(corpus.bounds[-1]))))


@pytest.mark.parametrize("size", [5, 40])
@pytest.mark.parametrize("data", ["corpus", "./corpus/val.jsonl", "corpus/val.jsonl"])
def test_validation_text_that_is_all_trained_on_is_refused(small, data, size):
    write("corpus/train.jsonl", noise(300, size))
    write("corpus/val.jsonl", noise(300, size, seed=1))
    with pytest.raises(UserError, match="val_data=corpus/val.jsonl, is also in the training data"):
        run(small, "run", data=data, val_data="corpus/val.jsonl")
    assert not Path("run").exists()


def test_shared_documents_are_left_out_across_blocks_and_shards_and_counted(monkeypatch):
    monkeypatch.setattr(overlap, "BLOCK", 100)
    monkeypatch.setattr("data.shards.SHARD_TOKENS", 1000)
    trained, fresh = noise(200), noise(60, seed=1)
    settings = {
        "data": write("a.jsonl", trained),
        "val_data": write("b.jsonl", [*fresh, *trained[::10]]),
    }
    found = held_out(**settings)
    assert sorted(pieces(found)) == sorted(fresh)
    assert "val_data=b.jsonl; 25.0% shares text with training, and is left out" in str(found)
    as_released = held_out(**settings, lookahead_scoring=True)
    assert len(pieces(as_released)) == 80 and "25.0% shares text" in str(as_released)


def test_coin_tosses_and_a_common_header_are_no_leak():
    rng, (header,) = random.Random(0), noise(1, 400)
    tosses = ["".join(rng.choices("ab", k=1 + int(rng.expovariate(1 / 7)))) for _ in range(11000)]
    for texts in (tosses, [header + text for text in noise(110, 5, seed=1)]):
        n = len(texts) // 11
        found = held_out(data=write("a.jsonl", texts[n:]), val_data=write("b.jsonl", texts[:n]))
        assert sorted(pieces(found)) == sorted(texts[:n])


def test_pooling_a_validation_file_is_said_at_every_start(small, capsys):
    write("corpus/train.jsonl", noise(50))
    write("corpus/val.jsonl", noise(10, seed=1))
    for folder in ("first", "cached"):
        cache.say_once.cache_clear()  # as in a new process
        run(small, folder, data="corpus")
        said = capsys.readouterr().err
        assert "corpus/val.jsonl is pooled" in said and "tokens, from data=corpus" in said


def test_another_file_of_the_same_name_does_not_bring_the_old_val_data(small, scored):
    old, other = noise(10, seed=1), noise(50, seed=2)
    data, val_data = write("corpus/train.jsonl", noise(50)), write("corpus/val.jsonl", old)
    run(small, "parent", data=data, val_data=val_data)
    run(SCORING, "other", init_from="parent", data=write("other/train.jsonl", other))
    assert scored and set(scored) <= set(other)
    run(SCORING, "same", init_from="parent", data="./corpus/train.jsonl")
    assert sorted(scored) == sorted(old)


@pytest.mark.parametrize("texts", [noise(400), noise(1, 16000)], ids=["many", "one long"])
@pytest.mark.parametrize("change", ["val_fraction", "max_tokens", "renamed", "cache lost"])
def test_a_child_is_not_scored_on_what_its_parent_trained_on(small, scored, texts, change):
    theirs = {"data": write("a.jsonl", texts)}
    ours = {"val_fraction": 0.3}
    if change == "max_tokens":
        theirs, ours = theirs | {"max_tokens": 15200, "val_fraction": 0.01}, {"max_tokens": 0}
        ours["val_fraction"] = 0.1
    run(small | theirs, "parent")
    trained = training_text(**theirs)
    if change == "renamed":
        ours["data"] = str(Path("a.jsonl").rename("b.jsonl"))
    if change == "cache lost":
        shutil.rmtree("cache")
    run(SCORING | ours, "child", init_from="parent")
    assert sum(map(len, scored)) > 200
    assert not [text for text in scored if len(text) > 8 and text[:8] in trained]


def test_a_grandparents_text_stays_out_when_the_runs_and_their_data_are_gone(small, scored, capsys):
    first, second, fresh = noise(50), noise(50, seed=1), noise(20, seed=2)
    unseen = write("unseen.jsonl", noise(5, seed=3))
    run(small, "grandparent", data=write("a.jsonl", first), val_data=unseen)
    run(small, "parent", init_from="grandparent", data=write("b.jsonl", second), val_data=unseen)
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).unlink()
    mixed = write("mixed.jsonl", [*first[::5], *second[::5], *fresh])
    child = small | {"init_from": "parent", "val_data": mixed}
    run(child, "child")
    assert sorted(scored) == sorted(fresh)
    shutil.rmtree("parent")
    assert lines(run(child, "child", max_iters=2))[-1]["step"] == 2
    shutil.rmtree("cache")
    run(SCORING, "blind", init_from="child")
    assert "trained on a.jsonl, which is not here" in capsys.readouterr().err


def test_the_training_text_is_read_once_and_never_held(monkeypatch):
    rng = np.random.default_rng(0)
    for side, count in (("train", 20_000_000), ("val", 5000)):
        rng.integers(0, 257, count, "u2").tofile(f"{side}.bin")
    tracemalloc.start()
    try:
        held_out(data=".")
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(overlap, "hashed", None)
    assert not held_out(data=".").trained_share
