"""Hand edits to a copy of the source do what their author expects."""

import math
import random
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_run, edited_copy, lines, run, shell, tensors, write_shards

SOFT_CAP = (
    "model.py",
    "        return logits\n",
    "        return 0.01 * torch.tanh(logits / 0.01)\n",
)
Z_LOSS = "model.py", "        return loss\n", "        return loss + logits.logsumexp(-1) ** 2\n"


@pytest.mark.parametrize("vocab_size", [257, 50257])
def test_a_soft_cap_and_a_z_loss_act_in_training_validation_and_sampling(tiny, vocab_size):
    """With logits held near 0, the loss stays at ln V and the z-loss at its square."""
    if vocab_size > 257:
        tiny = tiny | {"data": write_shards("shards"), "n_embd": 8}
    source, uniform = edited_copy(SOFT_CAP, Z_LOSS), math.log(vocab_size)
    shell(source / "train.py", out_dir="run", mask="prefix", **tiny)
    losses = [x[key] for x in lines("run") for key in ("train_loss", "val_loss") if key in x]
    assert losses == pytest.approx([uniform + uniform**2] * 8, abs=0.03 * uniform)
    assert losses[-1] < losses[0]
    if vocab_size == 257:
        options = {"init_from": "run", "top_k": 0, "temperature": 0.1, "num_samples": 20}
        assert len(set(shell(source / "sample.py", max_new_tokens=20, **options).stdout)) > 60


@pytest.mark.parametrize("rows", [1, 12])
def test_rope_that_turns_nothing_equals_a_rate_of_zero_at_any_size(tiny, rows):
    settings = tiny | {"global_batch_size": rows, "micro_batch_size": rows, "max_iters": 3}
    settings["init"] = "textbook"
    turn = "    x1, x2 = x.chunk(2, dim=-1)\n"
    edits = {
        "a": ("model.py", turn, "    return x\n" + turn),
        "b": ("model.py", "rates = 1 / cfg", "rates = 0 / cfg"),
    }
    for name, edit in edits.items():
        shell(edited_copy(edit, folder=f"source_{name}") / "train.py", out_dir=name, **settings)
    assert_same_run("a", "b", tolerance=1e-5)
    assert abs(lines(run(settings, "c"))[-1]["val_loss"] - lines("a")[-1]["val_loss"]) > 1e-4


def test_using_the_mlps_input_again_and_calling_zero_grad_change_nothing(tiny):
    settings = tiny | {"global_batch_size": 8}  # a hidden layer of 49,152 numbers
    source = edited_copy(
        ("model.py", "F.relu(x).square()", "F.relu(x).square() + (x - F.relu(x) + F.relu(-x))"),
        (
            "train.py",
            "    machine = batches.machine\n",
            "    machine = batches.machine\n    model.zero_grad()\n",
        ),
    )
    shell(source / "train.py", out_dir="edited", **settings)
    assert_same_run("edited", run(settings, "plain"), tolerance=1e-3)


def test_a_stock_linear_layer_keeps_its_start_and_is_the_same_for_any_number_of_ranks(tiny):
    out = "        self.out = Linear(cfg.mlp_dim, cfg.n_embd, cfg.bias)\n"
    layer = "        self.mine = nn.Linear(32, 32)\n        nn.init.eye_(self.mine.weight)\n"
    source = edited_copy(
        ("model.py", out, out + layer), ("model.py", "self.up(x)", "self.up(self.mine(x))")
    )
    settings = tiny | {"muon_lr": 1e-4}
    shell(source / "train.py", out_dir="one", **settings)
    shell(source / "train.py", out_dir="two", ranks=2, **settings)
    assert_same_run("one", "two", tolerance=1e-3)
    weight = tensors("one")["model.blocks.0.mlp.mine.weight"]
    assert 0 < (weight - torch.eye(32)).abs().max() < 1e-3


def recipes():
    """Each section of docs/editing.md that has a diff: its edits, and its command's flags."""
    text = (ROOT / "docs" / "editing.md").read_text()
    pattern = r"## (.*)\n\n```diff\n([^`]*)```\n\n    python train.py(.*)"
    for title, diff, flags in re.findall(pattern, text):
        edits = []
        for hunk in diff.split("--- ")[1:]:
            file, *rows = hunk.splitlines(keepends=True)
            old, new = ("".join(row[1:] for row in rows if row[0] != sign) for sign in "+-")
            edits.append((file.strip(), old, new))
        yield pytest.param(edits, flags.split(), id=title)


def test_the_guide_has_its_six_recipes():
    assert len(list(recipes())) == 6


@pytest.mark.parametrize(("edits", "flags"), list(recipes()))
def test_each_recipe_in_the_guide_trains_changes_the_result_and_samples(tiny, edits, flags):
    genes = ("".join(random.Random(i).choices("ACGT", k=30)) for i in range(60))
    Path("genes.fasta").write_text("".join(f">gene\n{g[:20]}\n{g[20:]}\n" for g in genes))
    if "--data=genes.fasta" in flags:
        tiny = tiny | {"data": "genes.fasta"}
    source = edited_copy(*edits)
    shell(source / "train.py", *flags, out_dir="edited", **tiny)
    shell(source / "sample.py", init_from="edited", max_new_tokens=9)
    first, *_, last = lines("edited")
    assert last["train_loss"] < first["train_loss"]
    unedited = tiny | ({"mask": "window"} if "--mask=strided" in flags else {})
    assert abs(last["val_loss"] - lines(run(unedited, "plain"))[-1]["val_loss"]) > 1e-5
