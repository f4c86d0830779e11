"""Where a model's weights come from: a seed, one of our runs, or an open model."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from config import Config
from data import hub, vocabulary
from data.packing import Cursor
from data.prepare import Data
from data.tokenizer import Tokenizer
from model import GPT
from store.checkpoint import Checkpoint, load_weights
from store.pretrained import Pretrained
from store.record import LATEST
from system.errors import UserError
from system.machine import seed_everything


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

    def __init__(self, source: str, own: Checkpoint | None = None) -> None:
        self.own = own  # of the run that is to go on, and then its weights are loaded later
        self.checkpoint = checkpoint_at(Path(source)) if source else None
        self.pretrained: Pretrained | None = None
        if source and not self.checkpoint:
            failure = f"init_from={source} is not a run with a checkpoint, or a model's folder"
            folder = hub.model_folder(source, failure, weights=True)
            if not (folder / "config.json").exists():
                raise UserError(f"{failure}: it has no {LATEST} and no config.json")
            self.pretrained = Pretrained(folder)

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
        """The one that came with the weights, if any did."""
        for saved in (self.own, self.checkpoint):
            if saved and saved.cfg.tokenizer == cfg.tokenizer and saved.has_vocabulary:
                return Tokenizer(cfg.tokenizer, saved.vocabulary)
        if self.pretrained and vocabulary.is_in(self.pretrained.folder):
            return Tokenizer(cfg.tokenizer, partial(vocabulary.saved_in, self.pretrained.folder))
        return Tokenizer(cfg.tokenizer)

    def vocab_size(self, cfg: Config) -> int:
        """An open model may have more rows than its tokenizer has ids."""
        if saved := self.checkpoint or self.own:
            return saved.vocab_size
        if self.pretrained:
            return self.pretrained.config["vocab_size"]
        return self.tokenizer(cfg).vocab_size

    def weights(self, cfg: Config) -> dict[str, Tensor]:
        if self.checkpoint:
            return self.checkpoint.part("model")
        return self.pretrained.weights(cfg) if self.pretrained else {}

    def model(self, cfg: Config, copy: bool = True) -> GPT:
        """Without `copy`, the weights stay as they lie in the file, which serves for reading."""
        seed_everything(cfg.seed)
        model = GPT(cfg, self.vocab_size(cfg))
        if self.own or not (self.checkpoint or self.pretrained):
            model.initialise()
            return model
        if self.checkpoint:
            self.checkpoint.require_same_function(cfg.allow_edits)
        weights = self.weights(cfg)
        if not cfg.rope:
            weights["position_embedding"] = weights["position_embedding"][: cfg.block_size]
        load_weights(model, weights, cfg.init_from, assign=not copy)
        return model

    def describe(self, cfg: Config) -> dict[str, Any]:
        """For the record of a run that begins here."""
        weights, digest = self.weights(cfg), hashlib.sha256()
        for name in sorted(weights):
            digest.update(weights[name].contiguous().numpy().data)
        found: dict[str, Any] = {"weights": digest.hexdigest()[:16]} if weights else {}
        if self.checkpoint:
            found |= as_parent(self.checkpoint) | {"allow_edits": cfg.allow_edits}
        return found
