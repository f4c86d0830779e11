import json
import math
import random
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_same_run,
    attention_by_formula,
    lines,
    logits_of,
    random_model,
    run,
    shell,
    write_shards,
)

from attention.plan import Attention
from config import Config
from data.batches import Batches, ahead
from data.objective import Objective
from data.packing import TrainingRows
from data.prepare import load
from data.tokenizer import Tokenizer
from system import cli
from system.errors import UserError
from system.machine import Machine
from train import train
from validation import Validation


def scored(tiny, rank=0, ranks=1, **settings):
    torch.manual_seed(0)
    model = random_model(**tiny | settings)
    cfg, machine = model.cfg, Machine(model.cfg)
    machine.rank, machine.world_size = rank, ranks
    data = load(cfg, Tokenizer("bytes"))
    return model, data, Validation(data, Attention(cfg, machine), cfg, machine)


def tokens_of(corpus, piece):
    return torch.from_numpy(corpus.take(torch.arange(piece.length + 1).numpy() + piece.start))


def test_training_lowers_the_loss_and_logs_it(tiny):
    log = lines(run(tiny, "run", max_iters=31, eval_interval=10, dropout=0.1))
    assert [line["step"] for line in log] == list(range(1, 32))
    assert [line["step"] for line in log if "val_loss" in line] == [10, 20, 30, 31]
    assert log[0]["train_loss"] == pytest.approx(math.log(257)) and log[-1]["val_loss"] < 1.5


@pytest.mark.parametrize(
    ("ranks", "mask", "rows"),
    [(2, "causal", 1), (3, "prefix", 7), (2, "every_prefix", 5), (3, "every_prefix", 2)],
)
def test_ranks_with_unequal_work_or_none_give_the_weights_of_one_process(tiny, ranks, mask, rows):
    settings = tiny | {"mask": mask, "global_batch_size": rows}
    shell("train.py", ranks=ranks, out_dir="many", micro_batch_size=2, **settings)
    assert_same_run("many", run(settings, "one"), tolerance=1e-3)


def test_three_ranks_resume_to_the_bit_with_the_loss_in_chunks(tiny):
    settings = tiny | {"tokenizer": "gpt2", "n_embd": 8, "mask": "prefix", "decay_fraction": 0}
    settings |= {"data": write_shards("shards"), "global_batch_size": 4, "eval_interval": 2}
    for out_dir, steps in (("parts", 2), ("parts", 4), ("whole", 4)):
        shell("train.py", ranks=3, out_dir=out_dir, **settings | {"max_iters": steps})
    assert_same_run("parts", "whole")


def test_the_next_step_is_read_while_this_one_runs():
    made, items = threading.Semaphore(0), []
    for item in ahead(made.release() or i for i in range(1, 4)):
        items.append(item)
        if item == 1:
            assert made.acquire(timeout=10) and made.acquire(timeout=10)
    assert items == [1, 2, 3]


def test_mfu_counts_the_matrices_and_the_visible_pairs(tiny, monkeypatch):
    class Card(Machine):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.peak_flops = 1e9

    monkeypatch.setattr("train.Machine", Card)
    log = run(tiny, "run", mask="window,causal", max_iters=1) / "metrics.jsonl"
    line, data = json.loads(log.read_text()), scored(tiny)[1]
    pieces = [p for row in TrainingRows(data.train.bounds, 48, 1337).take(5) for p in row]
    pairs = sum(min(q + 1, 5) + q + 1 for piece in pieces for q in range(piece.length))
    flops = 6 * (2 * 12 * 32**2 + 257 * 32) * line["tokens"] + 12 * 32 * pairs
    assert line["mfu"] == pytest.approx(flops / line["seconds"] / 1e9)


@pytest.mark.parametrize("mask", ["causal", "prefix"])
def test_validation_equals_a_loop_over_pieces(tiny, mask):
    model, data, validation = scored(tiny, mask=mask)
    everything, suffixes = [], []
    for piece in (piece for row in validation.held_out.rows for piece in row):
        tokens = tokens_of(data.val, piece)
        for P, losses in ((1, everything), (piece.split, suffixes)):
            logits = logits_of(model, tokens[None, :-1], [[(piece.length, min(P, piece.length))]])[
                0
            ]
            losses += F.cross_entropy(logits, tokens[1:], reduction="none")[P - 1 :].tolist()
    metrics = validation.evaluate(model, 1.0)
    assert len(everything) == data.val.bounds[-1]
    assert metrics["val_loss_all"] == pytest.approx(sum(everything) / len(everything), rel=1e-5)
    assert metrics["val_loss"] == pytest.approx(sum(suffixes) / len(suffixes), rel=1e-5)
    assert metrics["val_bpb"] == pytest.approx(metrics["val_loss"] / math.log(2))


def test_the_scored_targets_are_the_same_for_every_mask_batch_size_and_number_of_ranks(tiny):
    def targets(ranks=1, **settings):
        found = []
        for rank in range(ranks):
            model, _, validation = scored(tiny, rank, ranks, **settings)
            rows = (
                Objective.of(model.cfg).suffix_rows(validation.held_out.rows)
                or validation.held_out.rows
            )
            for batch in validation.batches(rows):
                columns = batch.inputs, batch.targets, batch.layout.position
                found += torch.stack(columns, -1)[batch.in_suffix].tolist()
        return sorted(found), validation.held_out.fingerprint

    expected = targets()
    assert len(expected[0]) > 100
    assert targets(mask="prefix", micro_batch_size=1, seed=5) == expected
    assert targets(mask="window", document_mask=False, global_batch_size=2) == expected
    assert targets(3, mask="every_prefix", stride=2) == targets(2, suffix_loss=True) == expected
    assert targets(block_size=40)[1] != expected[1]


@pytest.mark.parametrize(
    "settings", [{"mask": "window", "window": 48}, {"mask": "every_prefix", "stride": 48}]
)
def test_a_window_or_stride_of_block_size_gives_causals_numbers(tiny, settings):
    assert_same_run(run(tiny | settings, "a"), run(tiny, "b"), tolerance=1e-3)


def test_the_control_trains_on_the_prefix_arms_targets(tiny):
    arms = {"control": {"suffix_loss": True}, "prefix": {"mask": "prefix"}, "causal": {}}
    control, prefix, causal = (lines(run(tiny | arm, name))[-1] for name, arm in arms.items())
    assert control["tokens"] == prefix["tokens"] == causal["tokens"] == causal["targets"]
    assert control["targets"] == prefix["targets"] < 0.7 * causal["targets"]


def test_every_prefix_equals_a_loop_of_unmasked_passes(tiny):
    model, data, validation = scored(tiny, mask="every_prefix", stride=1)
    rows = TrainingRows(data.train.bounds, 48, seed=0).take(2)
    batches = list(Batches(data.train, rows, model.cfg, validation.machine))
    assert len(batches) > 1 and max(len(batch.inputs) for batch in batches) == 8
    plan, looped = validation.attention.plan, 0
    packed = sum(model(b.inputs, b.positions, plan(b.layout), b.targets)[0] for b in batches)
    for tokens in (tokens_of(data.train, piece) for row in rows for piece in row):
        for n in range(1, len(tokens)):
            states = model.states(
                tokens[None, :n], torch.arange(n)[None], [attention_by_formula] * 2
            )
            looped += F.cross_entropy(model.logits(states[0, -1]), tokens[n])
    results = [(x, *torch.autograd.grad(x, list(model.parameters()))) for x in (packed, looped)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "arm", sorted((ROOT / "configs" / "masks").glob("*.yaml")), ids=lambda p: p.stem
)
def test_no_arm_gets_under_the_entropy_of_random_text(tiny, arm):
    rng = random.Random(0)
    Path("noise.txt").write_text("".join(rng.choices("abcd", k=40000)))
    settings = tiny | cli.Parser(None, cli.TRAIN_KEYS).settings([str(arm)])
    last = lines(run(settings, "run", data="noise.txt", max_iters=60, eval_interval=0))[-1]
    assert math.log(4) - 0.005 < min(last["val_loss"], last["val_loss_all"]) < math.log(4) + 0.1


def test_a_run_is_scored_under_another_mask_and_left_as_it_was(tiny):
    trained = lines(run(tiny, "run", max_iters=20))
    same = lines(run({"init_from": "run", "eval_only": True}, "same"))
    assert len(same) == 1 and same[0]["val_loss"] == pytest.approx(trained[-1]["val_loss"])
    train({"out_dir": "run", "eval_only": True, "mask": "window", "window": 1})
    (other,) = Path("out").iterdir()
    assert lines(other)[0]["val_loss"] > same[0]["val_loss"] and lines("run") == trained


def test_naming_a_runs_data_again_keeps_its_split_and_val_data_needs_no_other(tiny):
    shutil.copy(tiny["data"], "mine.jsonl")
    trained = lines(run(tiny, "run", data="mine.jsonl", val_fraction=0.03))[-1]
    scoring = {"init_from": "run", "eval_only": True, "device": "cpu"}
    again = lines(run(scoring, "again", data="./mine.jsonl"))[0]
    assert again["val_loss_all"] == pytest.approx(trained["val_loss_all"])
    Path("mine.jsonl").unlink()
    Path("new.txt").write_text("a dog sat on the cat and ran, " * 3)
    assert lines(run(scoring, "other", val_data="new.txt"))[0]["val_loss_all"] < math.log(257)


def test_a_tilde_is_the_home_folder():
    given = cli.Parser(None, cli.TRAIN_KEYS).settings(["--out_dir=~/run"])
    assert given == {"out_dir": str(Path.home() / "run")}


def test_compiling_changes_no_result(tiny, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = tiny | {"mask": "prefix", "micro_batch_size": 3, "optimizer": "adamw"}
    assert_same_run(run(settings, "a", compile=True), run(settings, "b"), tolerance=2e-3)


def test_fine_tuning_goes_on_to_new_batches(tiny):
    whole, _ = lines(run(tiny, "whole", max_iters=12)), run(tiny, "base")
    child = lines(run({"init_from": "base", "device": "cpu", "log_interval": 1}, "child"))
    assert [x["tokens"] + whole[5]["tokens"] for x in child[1:]] == [x["tokens"] for x in whole[6:]]
    other = lines(run({"init_from": "base", "device": "cpu", "log_interval": 1}, "b", seed=1))
    assert [x["tokens"] for x in other[1:]] != [x["tokens"] for x in lines(run(tiny, "c", seed=1))]


def test_a_causal_run_is_adapted_into_a_prefix_lm(tiny):
    base = lines(run(tiny, "base"))[-1]
    log = lines(run({"init_from": "base", "mask": "prefix", "max_iters": 30}, "new"))
    assert log[0]["step"] == 0 and log[0]["val_loss_all"] == pytest.approx(base["val_loss_all"])
    assert log[-1]["val_loss"] < log[0]["val_loss"]
    with pytest.raises(UserError, match="n_layer=5, but base has n_layer=2"):
        run({"init_from": "base", "n_layer": 5}, "bad")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--n_layers=2", "did you mean n_layer"),
        ("--dropout=2", "dropout=2.0 is impossible"),
        ("--muon_lr=nan", "muon_lr=nan is impossible"),
        ("--n_head=5", "multiple of n_head"),
        ("--max_iters=many", "max_iters"),
        ("--mask=windo", "not in masks.py"),
        ("--data=missing.txt", "missing.txt"),
        ("--data=empty.txt", "no text"),
        ("--data=short.txt", "too few for one batch"),
        ("--device=cuda:99", "no cuda:99"),
        ("missing.yaml", "no config file"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(argument, message):
    Path("empty.txt").touch()
    Path("short.txt").write_text("a few words only")
    stderr = shell("train.py", argument, out_dir="run", ok=False).stderr
    assert "Traceback" not in stderr and message in stderr.splitlines()[-1]
    assert stderr.count("error: ") == 1 and not Path("run").exists()


def test_yaml_as_people_save_it_gives_the_clean_settings_and_later_ones_win():
    text = "\ufeff# mine\r\nMask: prefix\r\n\r\nmuon_lr: 3e-4\r\n"
    text += "data: 007\r\nsubset: no\r\ncompile: No\r\nseed: 1\r\n"
    Path("A b.YML").write_bytes(text.encode())
    given = cli.Parser(None, cli.TRAIN_KEYS).settings(
        ["--mask=x", "A b.YML", "--seed", "2", "--eval_only"]
    )
    clean = {"mask": "prefix", "muon_lr": 3e-4, "data": "007", "subset": "no", "compile": False}
    assert given == clean | {"seed": 2, "eval_only": True}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("a: 1", "no setting 'a'"),
        ("- 1", "flat"),
    ],
)
def test_ambiguous_yaml_is_refused(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        cli.Parser(None, cli.TRAIN_KEYS).settings(["c.yaml"])


def test_shipped_configs_are_valid():
    read = cli.Parser(None, cli.TRAIN_KEYS).settings
    configs = {path.stem: Config(**read([str(path)])) for path in ROOT.glob("configs/**/*.yaml")}
    assert configs["demo"].n_embd == Config.n_embd and configs["124m_8k"].block_size == 8192


def test_a_runs_config_repeats_it(tiny):
    run(tiny, "a", mask="prefix", dropout=0.1)
    shell("train.py", "a/config.yaml", out_dir="b")
    assert_same_run("a", "b")
    assert json.loads(Path("a/run.json").read_text())["experiment"]["mask"] == "prefix"
