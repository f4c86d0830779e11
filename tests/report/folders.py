"""Run folders written by hand, and a comparison's files read back."""

import csv
import json
from pathlib import Path

from config import EXPERIMENT, Config

FILES = {"model.py": "a", "optim.py": "b"}


def write_run(folder, loss, accuracy=None, *, code=(FILES,), start=None, dtype="float32", **more):
    """Returns its record. A setting that is None is one that the run predates."""
    experiment = Config().stored(*EXPERIMENT) | {"max_iters": 20, "tokenizer": "bytes"}
    experiment |= {"mask_rules": "r", "data_content": "d", "validation_targets": "t"}
    experiment |= {"extended_from": []} | more
    record = {"id": "", "experiment": {k: v for k, v in experiment.items() if v is not None}}
    if code:
        versions = [{"step": 10 * i, "files": files} for i, files in enumerate(code)]
        record |= {"format": 2, "code": versions, "dtypes": [dtype], "start": start or {}}
    lines = []
    for step in (0,) if experiment["eval_only"] else (10, 20):
        value = loss + (step == 10)
        line = {"step": step, "tokens": 100 * step, "targets": 100 * step, "seconds": step / 10}
        line |= {"val_loss": value, "val_loss_all": value + 1}
        line |= {"val_loss_by_position": {"0": value + 1, "8": value}}
        lines.append(line if accuracy is None else line | {"val_exact_match": accuracy})
    Path(folder).mkdir(parents=True)
    Path(folder, "run.json").write_text(json.dumps(record))
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return record


def write_arm(name, losses, accuracies=None, **settings):
    """Under c/, with seeds from 0."""
    return [
        write_run(f"c/{name}/seed{i}", loss, accuracies and accuracies[i], seed=i, **settings)
        for i, loss in enumerate(losses)
    ]


def read_csv(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def results(folder):
    return {row["arm"]: row for row in read_csv(Path(folder, "results.csv"))}
