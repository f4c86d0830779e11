"""Reports on runs that exist."""

import re
from pathlib import Path

import numpy as np
import pytest
from folders import FILES, read_csv, results, write_arm, write_run
from helpers import edited_copy, shell
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy import stats

from compare import compare
from report import plot
from report.arms import find_arms
from report.results import Comparison
from system.errors import UserError

BASE, WORSE = [1.0, 1.2, 1.1], [1.21, 1.4, 1.32]
EDITED = FILES | {"model.py": "z"}


@pytest.fixture
def report(no_figures, capsys):
    def report(*folders):
        compare({"out_dir": "r"}, list(folders) or ["c"])
        return results("r"), "".join(capsys.readouterr())

    return report


def start(record, weights, step=20):
    return {"record": record, "weights": weights, "step": step}


def test_the_files_hold_each_metric_and_each_setting_that_differs(report):
    accuracies = [0.501, 0.523, 0.485], [0.903, 0.911, 0.899]
    write_arm("a", BASE, accuracies[0])
    write_arm("b", WORSE, accuracies[1], mask="window", window=8, muon_lr=0.01)
    rows, out = report()
    b = rows["b"]
    assert (b["verdict"], b["exact_match_verdict"]) == ("worse", "better")
    assert float(b["exact_match"]) == pytest.approx(np.mean(accuracies[1]))
    low, high = stats.ttest_rel(*accuracies[::-1]).confidence_interval(0.975)  # the first of two
    assert float(b["exact_match_difference"]) == pytest.approx((low + high) / 2)
    assert float(b["exact_match_ci95"]) == pytest.approx((high - low) / 2)
    assert "exact_match_verdict" in out
    columns = [[row[key] for key in ("mask", "window", "muon_lr")] for row in rows.values()]
    assert columns == [["causal", "", "0.03"], ["window", "8", "0.01"]]
    curves = [(x["arm"], x["seed"], x["step"], x["val_loss"]) for x in read_csv("r/curves.csv")]
    assert len(curves) == 12 and curves[-1] == ("b", "2", "20", "1.32")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"code": [EDITED]}, "code=model.py"),
        ({"code": [FILES, EDITED]}, "code=model.py"),
        ({"dtype": "bfloat16"}, "dtype=bfloat16"),
        ({"extended_from": [10]}, "extended_from=10"),
        ({"gone": 30}, "gone=30"),
        ({"activation": "gone"}, "activation=gone"),
    ],
)
def test_runs_made_differently_are_not_seeds_of_one_arm_and_the_report_says_how(
    report, change, said
):
    write_run("a", 1, seed=0), write_run("b", 2, seed=1, **change)
    rows, out = report("a", "b")
    assert [row["seeds"] for row in rows.values()] == ["1", "1"]
    assert re.search(f"b differs from a in: .*{said}", out)
    assert ("b was resumed under edited code, in model.py" in out) == (
        FILES in change.get("code", [])
    )


def test_a_removed_setting_is_absent_and_a_later_one_has_its_earlier_value(report):
    write_run("a", 1, gone=30), write_run("b", 2, embedding_norm=None)
    write_run("c", 2, gone=30, embedding_norm=True)
    rows, _ = report("a", "b", "c")
    assert [row["settings"] for row in rows.values()] == [
        "",
        "gone=(absent)",
        "embedding_norm=True",
    ]
    assert [row["embedding_norm"] for row in rows.values()] == ["False", "False", "True"]


def test_a_setting_with_no_effect_parts_no_seeds_and_unknown_code_is_said(report):
    write_run("a", 1, seed=0), write_run("b", 2, seed=1, window=2, code=None)
    rows, out = report("a", "b")
    assert list(rows) == ["a"] and "code and dtype are unknown: b" in out


@pytest.mark.parametrize("eval_only", [True, False], ids=["scored", "fine-tuned"])
def test_what_starts_from_trained_seeds_keeps_their_pairing(report, eval_only):
    for name, losses, mask in (("a", BASE, "causal"), ("b", WORSE, "window")):
        for i, parent in enumerate(write_arm(name, [9] * 3, mask=mask)):
            child = {"init_from": f"c/{name}/seed{i}", "start": start(parent, f"{name}{i}")}
            folder = f"{name}/{i if name == 'a' else 2 - i}/seed7"
            write_run(folder, losses[i], seed=7, eval_only=eval_only, block_size=1024, **child)
    _, b = report("a", "b")[0].values()
    low, high = stats.ttest_rel(WORSE, BASE).confidence_interval()
    assert (b["seeds"], b["verdict"]) == ("3", "worse")
    assert float(b["ci95"]) == pytest.approx((high - low) / 2)
    assert b["settings"] == "start.mask=window"


def test_one_checkpoint_scored_under_two_seeds_counts_once(report):
    source = {"init_from": "p", "eval_only": True, "start": start(write_run("p", 9), "w")}
    write_arm("a", [1, 1], **source), write_arm("b", [2, 2], mask="window", **source)
    rows, out = report()
    assert (rows["b"]["seeds"], rows["b"]["verdict"]) == ("1", "no claim") and "left out" in out


def test_two_children_of_one_parent_do_not_count_as_two_among_other_parents_children(report):
    for i, parent in enumerate(write_arm("p", BASE)):
        for seed in (0, 1):
            write_run(f"k/{i}-{seed}", 1, seed=seed, init_from="p", start=start(parent, str(i)))
    assert max(int(row["seeds"]) for row in report("k")[0].values()) <= 3


def test_other_starting_weights_at_the_same_path_are_listed(report):
    parent = write_run("p", 9)
    write_run("a", 1, init_from="p", start=start(parent, "v"))
    write_run("b", 1, init_from="p", start=start(parent, "w", step=30))
    write_run("c", 1, init_from="p", start=start(parent, "x"))
    rows, _ = report("a", "b", "c")
    assert [row["settings"] for row in rows.values()] == ["", "start.step=30", "start.weights=x"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"validation_targets": "u"}, "different targets"), ({"lookahead_scoring": None}, "biased")],
)
def test_runs_scored_otherwise_are_refused_with_the_command_that_mends_it(change, message):
    write_run("a", 1), write_run("b", 1, **change)
    with pytest.raises(UserError, match=f"{message}.* compare.py a b --eval_only --out_dir="):
        compare({"out_dir": "r"}, ["a", "b"])
    assert not Path("r").exists()


def test_a_report_imports_no_model_reads_a_shared_step_and_keeps_text_as_text():
    odd = r"=SUM(1) $\bad{$"
    write_run("a", 1), write_run(odd, 1, mask="@gone")
    log = Path(odd, "metrics.jsonl")
    log.write_text(log.read_text()[:-9])
    source = edited_copy()
    (source / "model.py").write_text("raise SystemExit('the model was imported')")
    assert "read at step 10" in shell(source / "compare.py", "a", odd, out_dir="r").stdout
    rows = results("r")
    assert list(rows) == ["a", "'" + odd] and rows["'" + odd]["mask"] == "'@gone"
    assert rows["a"]["val_loss"] == "2.0" and read_csv("r/curves.csv")[-1]["arm"] == "'" + odd
    assert Path("r/loss.pdf").read_bytes().startswith(b"%PDF")


def test_the_figures_show_differences_accuracy_windows_and_level_arms(monkeypatch):
    write_arm("causal", BASE, [0.9] * 3)
    for window, loss in ((32, 0.2), (8, 0.4)):
        write_arm(f"w{window}", [x + loss for x in BASE], [0.5] * 3, mask="window", window=window)
    arms, figures = find_arms([Path("c")]), []
    for arm, window in zip(arms[1:], (32, 8)):
        arm.swept, arm.value = "window", window
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: figures.append(figure))
    (
        plot.draw_curves(Comparison(arms, "window"), "a"),
        plot.draw_sweep(Comparison(arms, "window"), "b"),
    )

    panels = {axes.get_title(): axes for axes in figures[0].axes}
    wide, narrow = (panels[title].images[0].get_array() for title in ("w32 (W=32)", "w8 (W=8)"))
    inks = [
        (1 - image).sum() / (3 - sum(to_rgb(c)))
        for image, c in zip((wide, narrow), plot.COLOURS[1:])
    ]
    assert inks[0] > 2 * inks[1] > 0
    curve, upright = panels["Difference by position"].lines[1:3]
    assert list(curve.get_ydata()) == pytest.approx([0.2, 0.2]) and upright.get_xdata()[0] == 32
    assert list(panels["exact_match by data"].lines[0].get_ydata()) == pytest.approx([0.9, 0.9])
    level, star, line = figures[1].axes[0].lines[:3]
    assert list(level.get_ydata()) == pytest.approx([1.1, 1.1]) and star.get_xdata()[0] == 32
    assert list(line.get_xydata().flat) == pytest.approx([8, 1.5, 32, 1.3])


def test_a_window_as_wide_as_the_row_is_still_listed_beside_a_narrow_one(report):
    write_run("a", 1, mask="window", window=8), write_run("b", 1, mask="window", window=512)
    assert report("a", "b")[0]["b"]["settings"] == "window=512"
