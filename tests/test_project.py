"""The project as a whole: its wheel and its benchmarks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, flags


def python(*args, **options):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_installed_command_and_the_python_example_run_from_any_folder(tiny):
    ignored = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=ignored)
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target=site", "./source")
    shutil.rmtree("source")
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "nanomask"}
    Path("model.py").write_text("raise SystemExit('a file of the user was imported')")
    arguments = ["compare", "configs/demo.yaml", "--arms=control", *flags(tiny)]
    environment = os.environ | {"PYTHONPATH": "site"}
    assert "control" in python("site/bin/nanomask", *arguments, env=environment)
    assert Path("out/compare/loss.png").exists()
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    example = example.replace("out/demo/causal", "out/compare/control")
    Path("config.py").write_text("mine = True")
    example = f"import config\n{example}\nimport config\nassert config.mine"
    assert "torch.Size([2, 2, " in python("-c", example, env=environment)
    assert "--tokenizer" in python("-m", "nanomask", "prepare", "--help", env=environment)


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["bench", "--suite=cpu"], ["x dense", "x transformers", "stride 16", "resident MB"]),
        (["bench.prepare", "--only=opening"], ["second time"]),
    ],
)
def test_the_benchmarks_run_at_toy_size(arguments, expected):
    out = python("-m", *arguments, "--toy", cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert all(text in out for text in expected)


def test_the_check_for_a_new_card_runs_at_toy_size_and_a_cut_off_loses_nothing(tmp_path):
    line = [sys.executable, "-m", "bench.card", "--toy", f"--report={tmp_path}/card.md"]
    options = {"cwd": ROOT, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    python(*line[1:], **options)
    whole = Path("card.md").read_text()
    results = [" passed", "through train.py", "nanoGPT's recipe", "x dense SDPA", "auto (prefix on"]
    assert all(text in whole for text in results) and whole.count(": done after") == 5
    assert subprocess.run([*line, "throughput", "--minutes=0.005"], **options).returncode == 1
    assert Path("card.md").read_text().startswith(whole)
    assert "throughput: cut off" in Path("card.md").read_text()
