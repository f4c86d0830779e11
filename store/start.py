"""Where a model's weights come from: a seed, one of our runs, or GPT-2."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from config import Config
from data.packing import Cursor
from data.prepare import Data
from data.tokenizer import Tokenizer
from model import GPT
from store import gpt2
from store.checkpoint import Checkpoint, load_weights
from store.record import LATEST
from system.errors import UserError
from system.machine import seed_everything


def exists(source: str) -> bool:
    path = Path(source)
    files = path, path / LATEST, path / "config.json"
    return source in gpt2.SIZES or any(file.is_file() for file in files)


def checkpoint_at(path: Path) -> Checkpoint | None:
    file = path if path.is_file() else path / LATEST
    return Checkpoint(file) if file.exists() else None


def as_parent(saved: Checkpoint) -> dict[str, Any]:
    return {
        "step": saved.tally.step,
        "record": asdict(saved.record),
        "data": saved.cfg.stored("data"),
    }


def ancestors(cfg: Config) -> Iterator[dict[str, Any]]:
    """The runs that the weights descend from. Once a run has begun, its own record names them."""
    if cfg.out_dir and (own := checkpoint_at(Path(cfg.out_dir))):
        start = own.record.start
    else:
        parent = checkpoint_at(Path(cfg.init_from))
        start = as_parent(parent) if parent else {}
    while "record" in start:
        yield start
        start = start["record"]["start"]


class Start:
    """`source` is init_from. Without one, the weights are drawn from the seed."""

    def __init__(self, source: str, superseded: bool = False) -> None:
        self.superseded = superseded  # by a checkpoint of the run's own, which is loaded later
        self.checkpoint: Checkpoint | None = None
        self.folder: Path | None = None  # GPT-2's
        path = Path(source)
        if not source:
            return
        if not exists(source):
            raise UserError(
                f"init_from={source} is not a run with a checkpoint, a GPT-2 folder "
                f"or one of {', '.join(gpt2.SIZES)}"
            )
        self.checkpoint = checkpoint_at(path)
        if not self.checkpoint:
            self.folder = path if (path / "config.json").exists() else gpt2.download(source)

    @property
    def progress(self) -> float:
        """How far the training of these weights had come."""
        saved = self.checkpoint
        return saved.cfg.progress_at(saved.tally.step) if saved else 1.0

    def cursor(self, cfg: Config, data: Data) -> Cursor:
        """Where a new run begins to read: never at the batches that its weights were trained on."""
        if not (saved := self.checkpoint):
            return 0, 0, 0
        same_data = saved.record.experiment.get("data_content") == data.train.fingerprint
        if same_data and (saved.cfg.block_size, saved.cfg.seed) == (cfg.block_size, cfg.seed):
            return saved.tally.cursor
        return saved.tally.cursor[0] + 1, 0, 0  # the next epoch, which has an order of its own

    def tokenizer(self, cfg: Config) -> Tokenizer:
        return Tokenizer(cfg.tokenizer, self.folder)

    def weights(self) -> dict[str, Tensor]:
        if self.checkpoint:
            return self.checkpoint.part("model")
        return gpt2.weights(self.folder) if self.folder else {}

    def model(self, cfg: Config, copy: bool = True) -> GPT:
        """Without `copy`, the weights stay as they lie in the file, which serves for reading."""
        seed_everything(cfg.seed)
        model, weights = GPT(cfg, self.tokenizer(cfg).vocab_size), self.weights()
        if not weights or self.superseded:
            model.initialise()
            return model
        if self.checkpoint:
            self.checkpoint.require_same_function(cfg.allow_edits)
        if not cfg.rope:
            weights["position_embedding"] = weights["position_embedding"][: cfg.block_size]
        load_weights(model, weights, cfg.init_from, assign=not copy)
        return model

    def describe(self, cfg: Config) -> dict[str, Any]:
        """For the record of a run that begins here."""
        weights, digest = self.weights(), hashlib.sha256()
        for name in sorted(weights):
            digest.update(weights[name].contiguous().numpy().data)
        found: dict[str, Any] = {"weights": digest.hexdigest()[:16]} if weights else {}
        if self.checkpoint:
            found |= as_parent(self.checkpoint) | {"allow_edits": cfg.allow_edits}
        return found
