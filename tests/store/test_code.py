"""A run knows the code that made it, and weights know their function. Each edits a copy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, edited_copy, lines, run, shell

import nanomask

MLP = "model.py", "F.relu(x).square()", "F.silu(x)"
SCHEDULE = "optim.py", "return min(rise, 1.0, fall)", "return min(rise, 1.0)"
LAST_SETTING = "\n    def __post_init__"
HARMLESS = [
    ("model.py", "    x = x.float()\n", "    # A remark.\n    x = (\n        x.float()\n    )\n"),
    ("model.py", "class MLP(nn.Module):\n", 'class MLP(nn.Module):\n    """Two layers."""\n'),
    (
        "masks.py",
        "@mask\ndef causal",
        "import math\n@mask\ndef near(q, k):\n    return k == q\n@mask\ndef causal",
    ),
    ("report/plot.py", "#0072B2", "#0000FF"),
    ("sample.py", 'SEPARATOR = "', 'SEPARATOR = "=='),
    ("config.py", LAST_SETTING, "    unused: float = 0.0\n" + LAST_SETTING),
]


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def error(*args, **settings):
    stderr = shell(*args, ok=False, **settings).stderr
    assert "Traceback" not in stderr
    return stderr.splitlines()[-1]


@pytest.mark.parametrize("edit", [MLP, SCHEDULE], ids=["model", "optim"])
def test_edited_code_is_refused_with_both_ways_on_and_each_works(tiny, edit):
    constant, source = tiny | {"decay_fraction": 0.0}, edited_copy(edit)
    before = lines(run(constant, "run"))
    for steps in (6, 9):  # neither called finished nor resumed
        message = error(source / "train.py", out_dir="run", **constant | {"max_iters": steps})
        assert f"in {edit[0]}," in message and "--allow_edits=true" in message
        assert "python run/source/train.py run/config.yaml" in message and lines("run") == before

    shell(Path("run/source/train.py").resolve(), "run/config.yaml", max_iters=9)
    assert_same_run("run", run(constant, "whole", max_iters=9))
    shell(source / "train.py", "run/config.yaml", max_iters=12, allow_edits=True)
    shell(source / "train.py", "run/config.yaml", max_iters=15)
    first, second = record("run")["code"]
    assert record("run")["allowed_edits"] == [[edit[0]]] and (first["step"], second["step"]) == (
        0,
        9,
    )
    assert edit[1] in Path("run/source", edit[0]).read_text()
    assert edit[2] in Path("run", second["copy"], edit[0]).read_text()
    assert "allow_edits" not in Path("run/config.yaml").read_text()


def test_a_run_records_its_commit_and_versions(tiny):
    source = edited_copy()
    git = ["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "a"]):
        subprocess.run(git + arguments, check=True)
    shell(source / "train.py", out_dir="run", **tiny)
    (code,) = record("run")["code"]
    assert code["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert code["torch"] == torch.__version__ and sys.version.startswith(code["python"])


def test_without_out_dir_edited_code_starts_a_new_folder_and_harmless_edits_do_not(tiny):
    shell("train.py", **tiny)
    assert "is finished" in shell(edited_copy(*HARMLESS) / "train.py", **tiny).stderr
    source = edited_copy(MLP)
    assert "is finished" in shell(source / "train.py", allow_edits=True, **tiny).stderr
    assert (
        "other code, in model.py: starting a new run" in shell(source / "train.py", **tiny).stderr
    )
    assert len(list(Path("out").iterdir())) == 2
    for script in (source / "train.py", "train.py"):
        assert "is finished" in shell(script, **tiny).stderr


def test_a_module_of_your_own_is_kept_and_counts(tiny):
    source = edited_copy(
        ("model.py", "F.relu(x).square()", "mine.f(x)"),
        ("model.py", "import torch\n", "import torch\nimport mine\n"),
    )
    (source / "mine.py").write_text("def f(x):\n    return x.relu()\n")
    shell(source / "train.py", out_dir="run", **tiny)
    (source / "mine.py").write_text("def f(x):\n    return x.tanh()\n")
    assert "in mine.py," in error(source / "train.py", out_dir="run", **tiny)
    shell(Path("run/source/sample.py").resolve(), init_from="run", max_new_tokens=3)


def test_a_constant_a_patch_and_the_building_of_the_model_count_as_code(tiny):
    run(tiny, "run")
    edits = {
        "config.py": ("config.py", LAST_SETTING, "    cap = 30.0\n" + LAST_SETTING),
        "patch.py": ("train.py", "import math\n", "import math\nimport patch\n"),
        "store/start.py": (
            "store/start.py",
            "model.initialise()",
            "model.initialise(), model.norm.requires_grad_(False)",
        ),
    }
    source = edited_copy(*edits.values())
    (source / "patch.py").write_text("import model\nmodel.ACTIVATIONS.clear\n")
    message = error(source / "train.py", out_dir="run", **tiny)
    assert all(file in message for file in edits)


def test_shared_blocks_and_another_width_export_and_a_scalar_weight_is_named(tiny):
    source = edited_copy(
        ("model.py", "Block(cfg) for _ in range(cfg.n_layer)", "[Block(cfg)] * cfg.n_layer"),
        ("model.py", "* cfg.mlp_dim", "* 3 * cfg.n_embd"),
        ("model.py", "(cfg.mlp_dim,", "(3 * cfg.n_embd,"),
    )
    shell(source / "train.py", out_dir="run", **tiny)
    assert "gives our logits" in shell(source / "export.py", "run", out_dir="hf").stdout
    line = "        self.dropout = cfg.dropout\n"
    edited_copy(("model.py", line, line + "        self.s = nn.Parameter(torch.ones(()))\n"))
    shell(source / "train.py", out_dir="scalar", **tiny)
    assert "the weight 'blocks.#.s'" in error(source / "export.py", "scalar", out_dir="no")


def test_weights_refuse_another_function_and_pass_a_refactoring(tiny):
    run(tiny, "run")
    source, uses = edited_copy(MLP), {"init_from": "run", "device": "cpu"}
    for script, more in (("sample.py", {}), ("train.py", {"eval_only": True}), ("train.py", {})):
        message = error(source / script, **uses | more)
        assert "edits in model.py" in message and f"python run/source/{script}" in message
    assert "edits in model.py" in error(source / "export.py", "run", out_dir="hf")
    shell(source / "train.py", allow_edits=True, out_dir="child", **uses)
    shell(source / "train.py", out_dir="child", max_iters=7, **uses)
    assert record("child")["start"]["allow_edits"]

    same = edited_copy(("model.py", "F.relu(x).square()", "x * x.clamp(min=0)"), folder="same")
    assert shell(same / "sample.py", **uses).stdout == shell("sample.py", **uses).stdout


def test_a_layer_added_since_is_named_and_with_allow_edits_starts_untrained(tiny):
    run(tiny, "run")
    out = "        self.out = Linear(cfg.mlp_dim, cfg.n_embd, cfg.bias)\n"
    layer = "model.py", out, out + "        self.side = Linear(32, 32)\n"
    source = edited_copy(layer, ("model.py", "self.up(x)", "self.up(x + self.side(x))"))
    assert "no longer fit" in error(source / "sample.py", init_from="run")
    done = shell(source / "train.py", init_from="run", allow_edits=True, out_dir="child")
    assert (
        "mlp.side" in done.stderr and lines("child")[0]["val_loss"] < lines("run")[0]["train_loss"]
    )


def test_an_export_that_transformers_computes_differently_is_not_written(tiny):
    source = edited_copy(MLP)
    shell(source / "train.py", out_dir="run", **tiny)
    assert "transformers' logits" in error(source / "export.py", "run", out_dir="hf")
    assert not Path("hf").exists() and not list(Path().glob(".export*"))


def test_a_rule_that_changes_only_before_its_piece_is_noticed(tiny):
    run(tiny, "run", document_mask=False)
    source = edited_copy(("masks.py", "    return k <= q\n", "    return (k <= q) & (k > -3)\n"))
    assert "is not the rule" in error(source / "sample.py", init_from="run")
    assert "masks.py (causal)" in error(source / "train.py", "run/config.yaml")


@pytest.mark.parametrize(
    ("line", "text", "value"),
    [
        ("cap: float = 0.0", "-3e1", -30.0),
        ("cap: float | None = None", "30", 30.0),
        ('cap: "typing.Optional[int]" = field(default=None)', "2", 2),
        ("cap: list[int] = field(default_factory=list)", "1,2", [1, 2]),
        ("cap: tuple[float, ...] = (1.0,)", "0.5,2", [0.5, 2.0]),
        ("cap: bool = False", "yes", True),
        ("cap: Literal[1, 2] = 1", "2", 2),
        ('cap: pathlib.Path = pathlib.Path("a")', "b/c", "b/c"),
        ('cap: float = TRAIN(0.0, "at 100%")', "30", 30.0),
    ],
)
def test_one_line_adds_a_setting_and_removing_it_leaves_runs_readable(tiny, line, text, value):
    imports = "config.py", "import math\n", "import math, pathlib, typing\n"
    source = edited_copy(imports, ("config.py", LAST_SETTING, f"    {line}\n{LAST_SETTING}"))
    before = Path(run(tiny, "old"), "run.json").read_text()
    assert "is finished" in shell(source / "train.py", out_dir="old", **tiny).stderr
    assert "cap is " in error(source / "train.py", out_dir="old", cap=text, **tiny)
    assert Path("old/run.json").read_text() == before

    shell(source / "train.py", out_dir="new", cap=text, **tiny)
    assert record("new")["experiment"]["cap"] == value
    assert "is finished" in shell(source / "train.py", "new/config.yaml").stderr
    if line == "cap: float = 0.0":
        shell(source / "sample.py", init_from="new", max_new_tokens=2, cap=1)
    assert nanomask.load("new").score("the", " cat") < 0
    assert lines(run(tiny, "new", max_iters=7))[-1]["step"] == 7


def test_a_run_keeps_the_value_that_it_had_before_a_setting_existed(tiny):
    shell("train.py", **tiny)
    (folder,) = Path("out").iterdir()
    line = '    cap: float = TRAIN(30.0, "", before=0.0)\n'
    source = edited_copy(("config.py", LAST_SETTING, line + LAST_SETTING))
    stderr = shell(source / "train.py", **tiny).stderr
    assert "keeps cap=0.0" in stderr and f"--out_dir={folder}" in stderr
    assert "done;" in shell(source / "train.py", cap=30, **tiny).stderr


def test_a_child_of_weights_that_have_since_been_trained_further_is_another_run(tiny, capsys):
    run(tiny, "base")
    child = {"init_from": "base", "max_iters": 2, "device": "cpu"}
    run(child, "child"), shell("train.py", **child), run(tiny, "base", max_iters=9)
    assert "done;" in shell("train.py", **child).stderr and len(list(Path("out").iterdir())) == 2
    run(child, "child")
    assert "base has changed since child began" in capsys.readouterr().err


def test_shards_are_made_again_once_the_code_that_made_them_is_edited(tiny):
    shutil.copy(tiny["data"], "mine.jsonl")
    settings = tiny | {"data": "mine.jsonl", "max_iters": 1}
    shell("train.py", out_dir="a", **settings)
    source = edited_copy(("data/tokenizer.py", "import re\n", "import re  # a remark\n"))
    assert "validation tokens" not in shell(source / "train.py", out_dir="b", **settings).stderr
    edited_copy(
        ("data/tokenizer.py", "np.frombuffer(text.encode()", "np.frombuffer(text.upper().encode()")
    )
    shell(source / "train.py", out_dir="c", **settings)
    a, b, c = (record(folder)["experiment"]["data_content"] for folder in "abc")
    assert a == b != c
