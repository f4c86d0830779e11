"""From the settings that a user gave to a whole Config: what init_from and the data bring."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from attention.rule import settings_in_use
from config import EXPERIMENT, Config, keys
from data import vocabulary
from data.objective import NOT_INHERITED
from data.tokenized import tokenizer_of
from data.tokenizer import Tokenizer
from store.pretrained import Pretrained
from store.start import Start, checkpoint_at
from system.errors import UserError

# The rates that train a small model from scratch would wreck a pretrained one.
FINE_TUNING = {
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "beta1": 0.9,
    "warmup_iters": 10,
    "micro_batch_size": 2,
}
ROW = 1024  # for training an open model, whose context may be a hundred times that


def resolve(given: dict[str, Any], training: bool = True) -> tuple[Config, Start]:
    source, folder = given.get("init_from", ""), given.get("out_dir")
    own = checkpoint_at(Path(folder)) if folder else None
    if given.get("eval_only") and not source:
        if not own:
            raise UserError("eval_only needs weights: give --init_from=RUN_DIR or a hub id")
        # Scoring a run is an experiment of its own, and leaves that run's folder alone.
        return resolve(given | {"init_from": folder, "out_dir": ""})

    try:
        start = Start(source, own)
    except UserError:
        if not own or own.cfg.init_from != source:
            raise
        start, inherited = Start("", own), own.cfg.group("data", *EXPERIMENT)  # it outlived that
    else:
        inherited = brought_by(start, given)

    for key in (*keys("model"), "tokenizer") if source else ():
        if key in given and given[key] != inherited.get(key, given[key]):
            raise UserError(
                f"{key}={given[key]}, but {source} has {key}={inherited[key]}; leave it unset"
            )
    cfg = Config.of(inherited | given)
    cfg = replace(cfg, of_rules=settings_in_use(cfg))
    if training and start.pretrained and cfg.rope and "block_size" not in given:
        cfg = replace(cfg, block_size=min(cfg.block_size, ROW))
    if not cfg.rope and cfg.block_size > inherited.get("block_size", math.inf):
        raise UserError(
            f"block_size={cfg.block_size}, but {source} has learned only "
            f"{inherited['block_size']} positions"
        )
    return cfg, start


def brought_by(start: Start, given: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a new run that begins at `start`."""
    if start.checkpoint:
        if not ("mask" in given or given.get("allow_edits") or start.own):
            start.checkpoint.require_same_rules()
        return adapted(start.checkpoint.cfg, given.get("data"))
    if start.pretrained:
        settings = FINE_TUNING | start.pretrained.settings()
        return settings | {"tokenizer": own_tokenizer(start.pretrained, given)}
    of_data = Config(**{key: given[key] for key in keys("data") if key in given})
    tokenizer = "tokenizer" not in given and tokenizer_of(of_data)
    return {"tokenizer": tokenizer} if tokenizer else {}


def own_tokenizer(model: Pretrained, given: dict[str, Any]) -> str:
    """bytes or gpt2 if it is one of those, so that their shards fit; else the model's name."""
    source, rows = given["init_from"], model.config["vocab_size"]
    if vocabulary.is_in(model.folder):
        own = Tokenizer(source, partial(vocabulary.saved_in, model.folder))
        name = own.vocabulary.name or source
        asked = given.get("tokenizer", name)
        name = asked if asked == name or Tokenizer(asked).identity == own.identity else name
    else:
        by_size = {eot + 1: name for name, eot in vocabulary.KNOWN_EOT.items()}
        if not (name := given.get("tokenizer", by_size.get(rows))):
            return source  # token ids need none, and a text is refused
        own = Tokenizer(name)
    if own.vocab_size > rows:
        raise UserError(f"tokenizer={name} has {own.vocab_size} ids, and {source} only {rows}")
    return name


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
        settings["warmup_iters"] = FINE_TUNING["warmup_iters"]
    return settings
