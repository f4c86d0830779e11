"""With the real client, offline."""

import json
from pathlib import Path

import pytest
from helpers import lines, run, shell

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    yield
    wandb.teardown()


def records(folder):
    """The records in wandb's own files: a LevelDB log, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) in range(1, 7):
                at += left
                continue
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # whole, or the last part
                yield Record.FromString(pending)
                pending = b""


def history(folder):
    items = (record.history.item for record in records(folder) if record.HasField("history"))
    return [
        {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in row} for row in items
    ]


def test_rank_0_logs_every_metric_and_a_resumed_run_continues_it(tiny):
    shell("train.py", ranks=2, out_dir="run", wandb_log=True, **tiny)
    shell("train.py", out_dir="run", wandb_log=True, **tiny | {"max_iters": 8})
    logged = {row["step"]: row for row in history("run")}
    for line in lines("run"):
        line.pop("val_loss_by_position", None)
        assert {key: logged[line["step"]][key] for key in line} == pytest.approx(line)
    starts = [record.run for record in records("run") if record.HasField("run")]
    assert len(starts) == 2 and starts[0].run_id == starts[1].run_id
    assert {"n_layer", "mask"} <= {u.key for r in records("run") for u in r.config.update}


def test_a_comparisons_arms_share_a_group(tiny):
    shell("compare.py", arms="causal,window", out_dir="study", wandb_log=True, **tiny)
    runs = [r.run for arm in Path("study").glob("*/*") for r in records(arm) if r.HasField("run")]
    assert [run.run_group for run in runs] == ["study", "study"]


def test_no_login_is_said_at_start_up(tiny, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    done = shell("train.py", out_dir="run", wandb_log=True, ok=False, **tiny)
    assert "wandb login" in done.stderr.splitlines()[-1] and not Path("run").exists()


def test_a_wandb_failure_does_not_end_the_run(tiny, monkeypatch, capsys):
    monkeypatch.setattr(wandb.Run, "log", lambda *_: 1 / 0)
    assert lines(run(tiny, "run", wandb_log=True))[-1]["step"] == 6
    assert "the run goes on" in capsys.readouterr().err
