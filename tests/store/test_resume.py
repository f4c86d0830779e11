"""Runs that survive, shown with real processes."""

import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import ROOT, assert_same_run, command, flags, lines, run, shell, tensors
from safetensors import safe_open
from safetensors.torch import save_file

from model import GPT
from sample import sample
from system.errors import UserError
from system.machine import naming_memory
from train import train

KILLS = int(os.environ.get("NANOMASK_KILLS", 4))


@pytest.fixture
def long(tiny):
    return tiny | {"max_iters": 120, "eval_interval": 7, "mask": "prefix", "dropout": 0.1}


@contextmanager
def started(arguments):
    with subprocess.Popen(arguments, stderr=subprocess.STDOUT, stdout=open("log", "a")) as process:
        try:
            yield process
        finally:
            process.terminate()


def logged(folder):
    path = Path(folder) / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.0002)


def test_sigkill_at_random_moments_changes_nothing(long):
    long |= {"max_iters": 30 * KILLS, "checkpoint_interval": 3}
    rng, partial = random.Random(0), Path("killed/checkpoint.safetensors.partial")
    for kill in range(KILLS):
        goal = logged("killed") + rng.randint(4, 12)
        with started(command("train.py", out_dir="killed", **long)) as process:
            wait_for(lambda goal=goal: logged("killed") >= goal, process)
            if kill % 2:
                wait_for(partial.exists, process)
            else:
                time.sleep(rng.random() * 0.02)
            process.kill()
    with open("killed/metrics.jsonl", "a") as file:
        file.write('{"step": 9')
    assert_same_run(run(long, "killed"), run(long, "whole"))
    best = (tensors(folder, "best.safetensors") for folder in ("killed", "whole"))
    torch.testing.assert_close(*best, atol=0, rtol=0)
    assert {p.name for p in Path("killed").iterdir()} == {p.name for p in Path("whole").iterdir()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_a_second_process_is_refused(long, number):
    with started(command("train.py", out_dir="run", **long)) as process:
        wait_for(lambda: logged("run") > 5, process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="in use by a live run"):
            run(long, "run")
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == 128 + number
    assert tensors("run")["optimizer.head.AdamW.step"] == lines("run")[-1]["step"] < 120
    assert_same_run(run(long, "run"), run(long, "whole"))


def test_a_signal_during_evaluation_loses_neither_the_step_nor_the_evaluation(tiny, monkeypatch):
    forward = GPT.forward

    def interrupted(self, *batch):
        if not self.training:
            signal.raise_signal(signal.SIGTERM)
        return forward(self, *batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(GPT, "forward", interrupted)
        run(tiny, "run")
    assert lines("run")[-1]["step"] == 3 and "val_loss" not in lines("run")[-1]
    assert_same_run(run(tiny, "run"), run(tiny, "whole"))


@pytest.mark.parametrize("whom", ["torchrun", "a worker", "torchrun alone"])
def test_torchrun_stops_all_ranks_together_and_one_process_goes_on(tiny, whom):
    settings = tiny | {
        "max_iters": 60,
        "mask": "prefix",
        "optimizer": "adamw",
        "learning_rate": 1e-3,
    }
    with started(command("train.py", ranks=2, out_dir="run", **settings)) as process:
        wait_for(lambda: logged("run") > 3, process)
        workers = list(map(int, subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()))
        number = (
            signal.SIGTERM if whom == "torchrun" else signal.SIGUSR1
        )  # which it does not pass on
        os.kill(workers[1] if whom == "a worker" else process.pid, number)
        process.wait(25)
        with FileLock("run/.lock", timeout=25):
            assert whom == "torchrun" or "Traceback" not in Path("log").read_text()
    assert tensors("run")["optimizer.head.AdamW.step"] == lines("run")[-1]["step"] < 60
    assert_same_run(run(settings, "run", micro_batch_size=2), run(settings, "one"), tolerance=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_two_nodes_recover_from_a_killed_worker_and_give_one_processs_losses(tiny):
    settings = tiny | {"max_iters": 60, "checkpoint_interval": 4, "optimizer": "adamw"}
    settings |= {"learning_rate": 1e-3}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    agent += ["--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    agent += ["--local-addr=127.0.0.1", ROOT / "train.py", "--out_dir=run", *flags(settings)]
    with started(agent) as first, started(agent) as second:
        wait_for(lambda: logged("run") > 9, first)
        worker = subprocess.check_output(["pgrep", "-P", str(second.pid)]).split()[0]
        os.kill(int(worker), signal.SIGKILL)
        assert (first.wait(150), second.wait(30)) == (0, 0), Path("log").read_text()
    assert "resuming:" in Path("log").read_text()
    assert_same_run("run", run(settings, "one"), tolerance=2e-3)


def test_a_finished_run_says_so_and_more_steps_continue_it(tiny, capsys):
    before = Path(run(tiny, "run"), "metrics.jsonl").read_text()
    run(tiny, "run")
    assert "is finished" in capsys.readouterr().err
    assert Path(run(tiny, "run", max_iters=9), "metrics.jsonl").read_text().startswith(before)
    assert lines("run")[-1]["step"] == 9
    assert json.loads(Path("run/run.json").read_text())["experiment"]["extended_from"] == [6]
    with pytest.raises(UserError, match="max_iters is 9 there and 6 here"):
        run(tiny, "run")


def test_another_experiment_is_refused_with_what_differs(tiny):
    shutil.copy(tiny["data"], "moved.jsonl")
    before = lines(run(tiny, "run"))
    with pytest.raises(UserError, match="mask is causal there and window here; n_layer is 2 there"):
        run(tiny, "run", mask="window", n_layer=1)
    run(tiny, "run", data="moved.jsonl")
    with open("moved.jsonl", "a") as file:
        file.write('{"text": "one more"}\n')
    with pytest.raises(UserError, match="data_content is"):
        run(tiny, "run", data="moved.jsonl")
    assert lines("run") == before


def test_experiments_without_out_dir_do_not_collide(tiny):
    for seed in (1, 2, 1):
        train(tiny | {"seed": seed})
    assert len(list(Path("out").iterdir())) == 2


def test_checkpoints_are_also_written_by_time_and_the_best_weights_are_kept(tiny, monkeypatch):
    saved = []
    monkeypatch.setattr(
        "store.checkpoint.save_file", lambda *a: (saved.append(a[1].name), save_file(*a))
    )
    run(tiny, "timed", checkpoint_interval=0, checkpoint_minutes=1e-9)
    assert saved.count("checkpoint.safetensors.partial") == 6

    log = [
        x for x in lines(run(tiny, "overfit", max_iters=200, eval_interval=20)) if "val_loss" in x
    ]
    best = lines(run({"init_from": "overfit/best.safetensors", "eval_only": True}, "best"))[0]
    assert best["val_loss"] == pytest.approx(min(x["val_loss"] for x in log))
    assert best["val_loss"] < log[-1]["val_loss"]


@pytest.mark.parametrize("log_interval", [1, 100])
def test_divergence_stops_the_run_and_keeps_the_good_checkpoint(tiny, log_interval, monkeypatch):
    before, score = tensors(run(tiny, "run")), GPT.loss
    monkeypatch.setattr(GPT, "loss", lambda *a: score(*a) * torch.inf)
    with pytest.raises(UserError, match="diverged"):
        run(tiny, "run", max_iters=20, checkpoint_interval=1, log_interval=log_interval)
    torch.testing.assert_close(tensors("run"), before, atol=0, rtol=0)


def test_out_of_memory_gives_advice():
    with (
        pytest.raises(UserError, match="lower micro_batch_size"),
        naming_memory("lower micro_batch_size"),
    ):
        torch.empty(2**50)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny):
    before = tensors(run(tiny, "run"))
    done = subprocess.run(
        command("train.py", out_dir="run", **tiny | {"max_iters": 9}),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "the last checkpoint is whole" in done.stderr.splitlines()[-1]
    torch.testing.assert_close(tensors("run"), before, atol=0, rtol=0)
    assert not list(Path("run").glob("*.partial"))


def test_a_truncated_or_newer_checkpoint_gives_a_clear_message(tiny):
    path = run(tiny, "run") / "checkpoint.safetensors"
    header = json.loads(safe_open(path, "pt").metadata()["nanomask"])
    save_file(tensors("run"), path, {"nanomask": json.dumps(header | {"format": 99})})
    with pytest.raises(UserError, match="has format 99.*upgrade nanomask"):
        run(tiny, "run")
    os.truncate(path, path.stat().st_size - 1)
    assert "truncated" in shell("sample.py", init_from="run", ok=False).stderr


def test_format_1_still_opens(capsys):
    """The fixture is frozen: a later version must read it, not rewrite it."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1", ".", dirs_exist_ok=True)
    stored = lines("run")
    again = lines(run({"init_from": "run", "eval_only": True, "device": "cpu"}, "again"))
    assert again[0]["val_loss_all"] == pytest.approx(stored[-1]["val_loss_all"], abs=1e-4)
    assert abs(again[0]["val_loss"] - stored[-1]["val_loss"]) > 0.01  # scored without the bias
    sample({"init_from": "run", "prompt": "12 is", "temperature": 0, "device": "cpu"})
    assert capsys.readouterr().out == "12 is a number.\n"
    shell("train.py", "run/config.yaml", max_iters=stored[-1]["step"] + 1)
    assert lines("run")[:-1] == stored
    shell("train.py", "run/config.yaml", max_iters=110)
    # As the release that wrote the fixture goes on, from its optimiser state and with its scoring.
    assert lines("run")[-1]["val_loss"] == pytest.approx(0.13366, abs=2e-4)


def test_format_2_still_opens(capsys):
    """Frozen too: a run on pairs, without its copy of the source, which has moved on since."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "format2", ".", dirs_exist_ok=True)
    stored = lines("run")
    (again,) = lines(run({"init_from": "run", "eval_only": True, "device": "cpu"}, "again"))
    for key in ("val_loss", "val_exact_match"):
        assert again[key] == pytest.approx(stored[-1][key], abs=1e-4)
    sample({"init_from": "run", "prompt": "13 is", "temperature": 0, "device": "cpu"})
    assert capsys.readouterr().out == "13 is odd\n"
    shell("train.py", "run/config.yaml", max_iters=101, allow_edits=True)
    assert lines("run")[:-1] == stored and lines("run")[-1]["train_loss"] < 0.2
