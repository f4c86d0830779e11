"""Comparisons that train."""

import json
import random
import shutil
import signal
from pathlib import Path

import pytest
from folders import results
from helpers import ROOT, assert_same_run, edited_copy, lines, run, shell
from scipy import stats

from compare import PARSER, compare
from report.plans import read_arms
from store import checkpoint
from system.errors import UserError

MLP = "model.py", "F.relu(x).square()", "F.silu(x)"
pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def quick(tiny):
    return tiny | {"max_iters": 2, "out_dir": "c", "arms": ["causal,window"]}


def losses(folder):
    return [lines(seed)[-1]["val_loss"] for seed in sorted(Path(folder).iterdir())]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*.json*")}


def test_arms_are_paired_over_seeds_and_a_second_call_trains_only_what_is_missing(tiny, capsys):
    name = "mask=window,prefix window=2"
    compare(tiny | {"arms": ["causal", name], "out_dir": "c"}, [])
    assert "no claim" in capsys.readouterr().out
    alone = run(tiny, "alone", mask="window,prefix", window=2)
    assert_same_run("c/mask=window-prefix-window=2/seed1337", alone)
    arms = "--arms=causal", f"--arms={name}"
    second = shell("compare.py", *arms, out_dir="c", seeds=2, ranks=2, **tiny)
    assert second.stderr.count("is finished") == 2 and second.stdout.count("+/-") == 1

    a, b, row = losses("c/causal"), losses("c/mask=window-prefix-window=2"), results("c")[name]
    low, high = stats.ttest_rel(b, a).confidence_interval()
    assert float(row["val_loss"]) == pytest.approx(sum(b) / 2)
    assert float(row["difference"]) == pytest.approx((low + high) / 2)
    assert float(row["ci95"]) == pytest.approx((high - low) / 2)
    assert Path("c/loss.png").read_bytes().startswith(b"\x89PNG")


def test_an_arm_is_a_shipped_file_a_mask_a_file_or_overrides():
    Path("mine.yaml").write_text("n_layer: 1")
    assert read_arms(["control,sinks,mine.yaml", "window window=8"]) == {
        "control": {"mask": "causal", "suffix_loss": True},
        "sinks": {"mask": "sinks"},
        "mine": {"n_layer": 1},
        "window window=8": {"mask": "window", "window": 8},
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arms=windo"], "not in masks.py"),
        (["--arms=block_size=32"], "changes block_size"),
        (["--arms=causal"], "differs"),
        (["--arms=window=2"], "no effect"),
        (["--arms=log_interval=2"], "no effect"),
        (["--arms=prefix window"], "two masks"),
        (["--sweep=window=2,4"], "changes no arm"),
        (["--arms=window", "--sweep=window=2,4,4.0"], "are the same"),
        (["--sweep=windw=2,4"], "did you mean window"),
        (["--sweep=window=2,x"], "must be a number"),
        (["--sweep=seed=1,2"], "impossible"),
        (["--sweep=window"], "impossible"),
        (["--sweep=block_size=16,32"], "changes block_size"),
    ],
)
def test_a_bad_arm_or_sweep_is_refused_before_any_is_trained(quick, flags, message):
    with pytest.raises(UserError, match=message):
        compare(quick | PARSER.settings(["--arms=causal", *flags]), [])
    assert not Path("c").exists()


def test_a_sweep_trains_an_unaffected_arm_once_and_names_the_best_value(quick, capsys):
    compare(quick | {"sweep": ["window=2,9"]}, [])
    assert len(list(Path("c").glob("*/seed*"))) == 3
    best = min((2, 9), key=lambda window: losses(f"c/window-window={window}"))
    assert f"window is best at window={best}:" in capsys.readouterr().out
    rows = [(row["window"], row["best"]) for row in results("c").values()]
    assert rows == [("", "True"), ("2", str(best == 2)), ("9", str(best == 9))]


def test_trained_seeds_are_scored_again_in_pairs_but_one_checkpoint_is_no_seeds(quick, tiny):
    compare(quick | {"seeds": 2}, [])
    scoring = {"eval_only": True, "block_size": 96}
    compare(scoring | {"out_dir": "long"}, ["c"])
    alone = run(scoring, "alone", init_from="c/window/seed1338")
    assert losses("long/window")[1] == lines(alone)[-1]["val_loss"]
    low, high = stats.ttest_rel(losses("long/window"), losses("long/causal")).confidence_interval()
    assert float(results("long")["window"]["ci95"]) == pytest.approx((high - low) / 2)

    compare({"eval_only": True, "mask": "window", "out_dir": "masked"}, ["long/causal"])
    compare({"out_dir": "r"}, ["long/causal", "masked"])
    _, masked = results("r").values()
    assert masked["settings"] == "mask=window window=5" and masked["ci95"]
    with pytest.raises(UserError, match="same weights again"):
        compare(scoring | {"init_from": "c/causal/seed1337", "seeds": 2}, [])
    with pytest.raises(UserError, match="lies among"):
        compare(scoring | {"out_dir": "c"}, ["c"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_iters": 4, "seeds": 2}, "different schedules"),
        ({"muon_lr": 0.1}, "another experiment"),
    ],
)
def test_folders_that_do_not_fit_are_refused_before_anything_is_trained(quick, change, message):
    compare(quick | {"arms": ["window"]}, [])
    before = contents("c")
    with pytest.raises(UserError, match=message):
        compare(quick | change, [])
    assert contents("c") == before
    compare(quick | {"max_iters": 4}, [])
    assert "extended_from=2" in results("c")["window"]["settings"]


def test_edited_code_is_refused_first_and_once_allowed_is_listed_and_parts_seeds(quick):
    compare(quick | {"arms": ["causal"]}, [])
    script, before = edited_copy(MLP) / "compare.py", contents("c")
    settings = quick | {"arms": "window,causal", "seeds": 2}
    refusal = shell(script, ok=False, **settings).stderr
    assert "other code, in model.py" in refusal and "--allow_edits=true" in refusal
    assert contents("c") == before
    shell(script, allow_edits=True, **settings)
    found = [(row["seeds"], row["code"]) for row in results("c").values()]
    assert found == [("2", ""), ("1", "model.py"), ("1", "")]


def test_an_arm_in_another_dtype_or_from_weights_trained_further_is_listed(quick, tiny):
    children = {"init_from": str(run(tiny, "base")), "max_iters": 1, "out_dir": "c"}
    compare(children | {"arms": ["causal", "dtype=bfloat16"]}, [])
    assert results("c")["dtype=bfloat16"]["settings"] == "dtype=bfloat16"
    run(tiny, "base", max_iters=7)
    compare(children | {"arms": ["causal,window"]}, [])
    assert "start.step=7" in results("c")["window"]["settings"]


def test_a_comparison_of_format_1_takes_new_arms_and_is_scored_again(capsys):
    fixtures = ROOT / "tests/fixtures/format1"
    shutil.copytree(fixtures / "run", "c/causal/seed1337")
    shutil.copytree(fixtures / "shards", "shards")
    old = PARSER.settings(["c/causal/seed1337/config.yaml"]) | {"data": "shards", "out_dir": "c"}
    del old["mask"]
    compare(old | {"arms": ["causal", "window window=4 max_iters=2"]}, [])
    out, err = capsys.readouterr()
    assert "keep" in err and "lookahead_scoring=True" in err and "version 0.1" in out
    assert "code and dtype are unknown: c/causal/seed1337\n" in out

    compare({"eval_only": True, "data": "shards", "out_dir": "new"}, ["c"])
    assert "version 0.1" not in capsys.readouterr().out and len(results("new")) == 2
    record = json.loads(Path("new/causal/seed1337/run.json").read_text())
    assert record["experiment"]["lookahead_scoring"] is False


def test_a_signal_as_an_arm_finishes_stops_the_comparison(quick, monkeypatch):
    def save(path, *args, save=checkpoint.save):
        save(path, *args)
        if path.name == "checkpoint.safetensors":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(checkpoint, "save", save)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        compare(quick, [])
    assert [path.name for path in Path("c").iterdir()] == ["causal"]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_on_coin_tosses_no_arm_is_better_than_causal():
    rng = random.Random(0)
    for name, count in (("coin.txt", 12000), ("coin_val.txt", 1500)):
        tosses = (rng.choices("ab", k=1 + int(rng.expovariate(1 / 7))) for _ in range(count))
        Path(name).write_text("".join("".join(line) + "\n" for line in tosses))
    settings = {"data": "coin.txt", "val_data": "coin_val.txt", "document": "line"}
    settings |= {"n_layer": 2, "n_head": 1, "n_embd": 16, "block_size": 64, "device": "cpu"}
    settings |= {"max_iters": 40, "eval_interval": 0, "seeds": 3, "out_dir": "c"}
    compare(settings | {"arms": ["causal,prefix,control"]}, [])
    for arm in ("prefix", "control"):
        assert results("c")[arm]["verdict"] != "better"
        assert float(results("c")[arm]["difference"]) > 0


def test_seeds_that_never_train_are_refused(tiny):
    run(tiny, "run")
    with pytest.raises(UserError, match="same weights again"):
        compare({"init_from": "run", "max_iters": 0, "seeds": 2, "arms": ["causal,window"]}, [])


def test_a_sweep_may_end_at_the_whole_row_and_an_idle_data_setting_is_no_arm(tiny):
    compare(tiny | {"arms": ["causal,window"], "sweep": ["window=8,48"], "max_iters": 1}, [])
    assert "window window=48" in Path("out/compare/results.csv").read_text()
    with pytest.raises(UserError, match="no effect"):
        compare(tiny | {"arms": ["causal", "task_size=3"], "out_dir": "c"}, [])
