"""From the settings that a user gave to a whole Config: what init_from and the data bring."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from attention.rule import settings_in_use
from config import EXPERIMENT, Config, keys
from data.objective import NOT_INHERITED
from data.prepare import tokenizer_of
from store import gpt2
from store.checkpoint import Checkpoint
from store.record import LATEST
from store.start import Start, exists
from system.errors import UserError

# The rates that train a small model from scratch would wreck a pretrained one.
GPT2_FINE_TUNING = {
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "beta1": 0.9,
    "warmup_iters": 10,
    "micro_batch_size": 2,
}


def resolve(given: dict[str, Any]) -> tuple[Config, Start]:
    source, own = given.get("init_from", ""), Path(given.get("out_dir", "")) / LATEST
    has_run = bool(given.get("out_dir")) and own.exists()
    if given.get("eval_only") and not source:
        if not has_run:
            raise UserError("eval_only needs weights: give --init_from=RUN_DIR or gpt2")
        # Scoring a run is an experiment of its own, and leaves that run's folder alone.
        return resolve(given | {"init_from": given["out_dir"], "out_dir": ""})

    resumed = Checkpoint(own).cfg if has_run and source else None
    if resumed and resumed.init_from == source and not exists(source):  # it outlived its source
        start, inherited = Start(""), resumed.group("data", *EXPERIMENT)
    else:
        start = Start(source, superseded=bool(resumed))
        inherited = brought_by(start, given)

    for key in (*keys("model"), "tokenizer") if source else ():
        if key in given and given[key] != inherited.get(key, given[key]):
            raise UserError(
                f"{key}={given[key]}, but {source} has {key}={inherited[key]}; leave it unset"
            )
    cfg = Config.of(inherited | given)
    cfg = replace(cfg, of_rules=settings_in_use(cfg))
    if not cfg.rope and cfg.block_size > inherited.get("block_size", math.inf):
        raise UserError(
            f"block_size={cfg.block_size}, but {source} has learned only "
            f"{inherited['block_size']} positions"
        )
    return cfg, start


def brought_by(start: Start, given: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a new run that begins at `start`."""
    if start.checkpoint:
        if not ("mask" in given or given.get("allow_edits") or start.superseded):
            start.checkpoint.require_same_rules()
        return adapted(start.checkpoint.cfg, given.get("data"))
    if start.folder:
        return GPT2_FINE_TUNING | gpt2.settings(start.folder)
    tokenizer = tokenizer_of(given.get("data", Config.data))
    return {"tokenizer": tokenizer} if tokenizer else {}


def adapted(run: Config, data: str | None) -> dict[str, Any]:
    """A run's settings as the defaults of one that starts from it."""
    settings = run.group(*EXPERIMENT) | NOT_INHERITED | {"lookahead_scoring": False}
    settings |= {"tokenizer": run.tokenizer, "micro_batch_size": run.micro_batch_size}
    if data is None or Path(data).name == Path(run.data).name:
        settings |= run.group("data")  # split another way, it would validate on trained text
        if Path(data or run.data).resolve() != Path(run.data).resolve():
            settings["val_data"] = ""  # that belongs to the other file of this name
    if not run.init_from:  # trained weights want gentler rates, which need lowering only once
        settings |= {
            rate: settings[rate] / 4 for rate in ("muon_lr", "embedding_lr", "learning_rate")
        }
        settings["warmup_iters"] = GPT2_FINE_TUNING["warmup_iters"]
    return settings
