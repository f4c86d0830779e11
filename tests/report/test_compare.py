import csv
import json
from pathlib import Path

import pytest
from helpers import lines, run, shell
from scipy import stats

from compare import compare, read_arms
from report import table
from system.errors import UserError


def results(folder):
    with open(Path(folder) / "results.csv") as file:
        return {row["arm"]: row for row in csv.DictReader(file)}


def test_arms_are_paired_over_seeds_and_a_second_call_trains_only_what_is_missing(tiny):
    arms = ["--arms=causal", "--arms=mask=window,prefix window=2"]
    first = shell("compare.py", *arms, out_dir="c", **tiny)
    assert "no claim" in first.stdout and "+/-" not in first.stdout
    second = shell("compare.py", *arms, out_dir="c", seeds=2, ranks=2, **tiny)
    assert second.stderr.count("is finished") == 2 and second.stdout.count("+/-") == 1

    a, b = (
        [lines(folder)[-1]["val_loss"] for folder in sorted(Path("c", arm).iterdir())]
        for arm in ("causal", "mask=window-prefix-window=2")
    )
    row, expected = results("c")["mask=window,prefix window=2"], stats.ttest_rel(b, a)
    low, high = expected.confidence_interval()
    assert float(row["val_loss"]) == pytest.approx(sum(b) / 2)
    assert float(row["difference"]) == pytest.approx((low + high) / 2)
    assert float(row["ci95"]) == pytest.approx((high - low) / 2)
    assert Path("c/loss.png").read_bytes().startswith(b"\x89PNG")
    compare({"out_dir": "again"}, ["c"])
    assert [row["seeds"] for row in results("again").values()] == ["2", "2"]


@pytest.mark.parametrize("differences", [[0.1, 0.2, 0.15], [-0.1, 0.3], [-2, -1, -1.5, -3, -2]])
def test_the_interval_and_the_verdict_match_scipy(differences):
    test, judged = stats.ttest_1samp(differences, 0), table.judge(differences)
    assert judged["difference"] + judged["ci95"] == pytest.approx(test.confidence_interval().high)
    sign = "worse" if test.statistic > 0 else "better"
    assert judged["verdict"] == (sign if test.pvalue < 0.05 else "within noise")


def test_an_arm_is_a_shipped_file_a_mask_a_file_or_overrides():
    Path("mine.yaml").write_text("n_layer: 1")
    assert read_arms(["control,sinks,mine.yaml", "window window=8"]) == {
        "control": {"mask": "causal", "suffix_loss": True},
        "sinks": {"mask": "sinks"},
        "mine": {"n_layer": 1},
        "window window=8": {"mask": "window", "window": 8},
    }


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("windo", "not in masks.py"),
        ("block_size=32", "changes block_size"),
        ("causal", "differs"),
        ("window=5", "are the same"),
        ("prefix window", "two masks"),
    ],
)
def test_a_bad_arm_is_refused_before_any_is_trained(tiny, arm, message):
    with pytest.raises(UserError, match=message):
        compare(tiny | {"arms": ["causal", arm], "out_dir": "c"}, [])
    assert not Path("c").exists()


def test_existing_runs_are_read_at_a_shared_step_and_their_names_stay_text(tiny, capsys):
    odd = r"=SUM(1) $\bad{$"
    run(tiny, "a"), run(tiny, odd, mask="window")
    log = Path(odd, "metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:4]) + '{"torn')
    compare({"out_dir": "c"}, ["a", odd])
    out, rows = capsys.readouterr().out, results("c")
    assert "read at step 3" in out and "differs from a in: mask=window" in out
    assert list(rows) == ["a", "'" + odd]
    assert float(rows["a"]["val_loss"]) == lines("a")[2]["val_loss"]


@pytest.mark.parametrize("change", [{"block_size": 32}, {"data": "other.jsonl"}])
def test_runs_scored_on_other_targets_are_refused(tiny, change):
    texts = (json.loads(line)["text"] for line in Path(tiny["data"]).read_text().splitlines())
    Path("other.jsonl").write_text("".join(json.dumps({"text": t.upper()}) + "\n" for t in texts))
    run(tiny, "a"), run(tiny | change, "b")
    with pytest.raises(UserError, match="different targets"):
        compare({"out_dir": "c"}, ["a", "b"])
    assert not Path("c").exists()
