"""Where a model starts from: a seed, one of our runs, or GPT-2, and the settings that brings."""

from pathlib import Path
from typing import Any

from attention import facts
from config import Config, keys
from data.prepare import tokenizer_of
from data.tokenizer import Tokenizer
from model import GPT
from store import gpt2
from store.checkpoint import LATEST, Checkpoint
from system.errors import UserError
from system.machine import seed_everything

# The rates that train a small model from scratch would wreck a pretrained one.
GPT2_FINE_TUNING = {
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "beta1": 0.9,
    "warmup_iters": 10,
    "micro_batch_size": 2,
}


class Origin:
    """`given` holds the settings that the user wrote; `cfg` completes them."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.checkpoint: Checkpoint | None = None
        self.folder: Path | None = None  # GPT-2's
        source, inherited = given.get("init_from", ""), {}
        path, own = Path(source), Path(given.get("out_dir", "")) / LATEST
        has_run = bool(given.get("out_dir")) and own.exists()
        if has_run and given.get("eval_only") and not source:
            # Scoring a run is an experiment of its own, and leaves that run's folder alone.
            source, path = given["out_dir"], own
            given = given | {"init_from": source, "out_dir": ""}

        if not source:
            if given.get("eval_only"):
                raise UserError("eval_only needs weights: give --init_from=RUN_DIR or gpt2")
            if tokenizer := tokenizer_of(given.get("data", Config.data)):
                given = {"tokenizer": tokenizer} | given
        elif path.is_file() or (path / LATEST).exists():
            self.checkpoint = Checkpoint(path if path.is_file() else path / LATEST)
            inherited = adapted(self.checkpoint.cfg, given.get("data"))
            if "mask" not in given:
                require_same_rules(self.checkpoint, source)
        elif source in gpt2.SIZES or (path / "config.json").exists():
            self.folder = path if (path / "config.json").exists() else gpt2.download(source)
            inherited = GPT2_FINE_TUNING | gpt2.settings(self.folder)
        elif has_run and (resumed := Checkpoint(own).cfg).init_from == source:
            inherited = resumed.group("data", "mask", "model", "train")  # it outlived its source
        else:
            raise UserError(
                f"init_from={source} is not a run with a checkpoint, a GPT-2 folder "
                f"or one of {', '.join(gpt2.SIZES)}"
            )

        for key in (*keys("model"), "tokenizer"):
            if key in given and given[key] != inherited.get(key, given[key]):
                raise UserError(
                    f"{key}={given[key]}, but {source} has {key}={inherited[key]}; leave it unset"
                )
        self.cfg = Config(**inherited | given)
        if not self.cfg.rope and self.cfg.block_size > inherited.get("block_size", 2**63):
            raise UserError(
                f"block_size={self.cfg.block_size}, but {source} has learned only "
                f"{inherited['block_size']} positions"
            )
        self.tokenizer = Tokenizer(self.cfg.tokenizer, self.folder)

    def model(self, copy: bool = True) -> GPT:
        """Without `copy`, the weights stay as they lie in the file, which serves for reading."""
        seed_everything(self.cfg.seed)
        model = GPT(self.cfg, self.tokenizer.vocab_size)
        if self.checkpoint:
            weights = self.checkpoint.part("model")
        elif self.folder:
            weights = gpt2.weights(self.folder, list(model.state_dict()))
        else:
            model.initialise()
            return model
        if not self.cfg.rope:
            weights["position_embedding"] = weights["position_embedding"][: self.cfg.block_size]
        model.load_state_dict(weights, assign=not copy)
        return model


def adapted(run: Config, data: str | None) -> dict[str, Any]:
    """A run's settings as the defaults of one that starts from it."""
    settings = run.group("mask", "model", "train") | {"suffix_loss": False}
    settings |= {"tokenizer": run.tokenizer, "micro_batch_size": run.micro_batch_size}
    if data is None or Path(data).name == Path(run.data).name:
        settings |= run.group("data")  # split another way, it would validate on trained text
    if not run.init_from:  # trained weights want gentler rates, which need lowering only once
        settings |= {
            rate: settings[rate] / 4 for rate in ("muon_lr", "embedding_lr", "learning_rate")
        }
        settings["warmup_iters"] = GPT2_FINE_TUNING["warmup_iters"]
    return settings


def require_same_rules(saved: Checkpoint, source: str) -> None:
    """The name of the mask that a model was trained with must still mean that mask."""
    cfg = saved.cfg
    if facts.fingerprint(facts.layer_masks(cfg), cfg.block_size) != saved.rules:
        raise UserError(
            f"mask={cfg.mask} in masks.py is not the rule that {source} was trained with; "
            f"restore it, or pass --mask={cfg.mask} to use it as it is now"
        )
