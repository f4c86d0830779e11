"""Scoring every mask on the same targets."""

import hashlib
import math
from typing import Any

import numpy as np
import torch

from config import Config
from data.batches import count_tokens, prefix_at_split
from data.packing import Row, validation_rows
from data.prepare import Data
from errors import UserError
from scoring import Scorer


class Validation:
    def __init__(self, data: Data, cfg: Config) -> None:
        self.corpus, self.byte_lengths = data.val, data.byte_lengths
        packed = validation_rows(data.val.bounds, cfg.block_size, cfg.eval_tokens)
        self.rows = list(packed)
        # The first position of each bucket of val_loss_by_position: 0, 8, 16, 32, ...
        self.buckets = [0, *(2**i for i in range(3, (cfg.block_size - 1).bit_length()))]
        identity = f"{data.val.fingerprint} {cfg.tokenizer} {cfg.block_size}".encode()
        self.fingerprint = hashlib.sha256(identity + packed.pieces.tobytes()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{count_tokens(self.rows):,} of {self.corpus.bounds[-1]:,} held-out tokens"

    def evaluate(self, scorer: Scorer) -> dict[str, Any]:
        """The validation metrics, or none if a signal asked a rank to stop meanwhile."""
        scorer.model.eval()
        everything, suffix = self.totals(scorer, self.rows)
        if scorer.reads_split:
            _, suffix = self.totals(scorer, prefix_at_split(self.rows))
        scorer.model.train()
        if scorer.machine.highest(scorer.machine.stop_signal) != [0]:
            return {}
        nats, targets, text_bytes = suffix.sum(1)
        metrics = {"val_loss": nats / targets, "val_loss_all": everything[0] / everything[1]}
        if not math.isfinite(sum(metrics.values())):
            raise UserError("the validation loss is not finite: the run diverged; lower the rates")
        if self.byte_lengths is not None:
            metrics["val_bpb"] = nats / text_bytes / math.log(2)
        by_position = {
            str(at): n / count for at, (n, count, _) in zip(self.buckets, suffix.T) if count
        }
        return metrics | {"val_loss_by_position": by_position}

    @torch.no_grad()
    def totals(self, scorer: Scorer, rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
        """Nats, targets and bytes: (3,) over all targets, and (3, buckets) over the suffixes."""
        everything, suffix = np.zeros(3), np.zeros((3, len(self.buckets)))
        for batch in scorer.batches(self.corpus, rows):
            if scorer.machine.stop_signal:
                break
            scored = batch.targets >= 0
            nats, targets = scorer(batch)[1].cpu()[scored].numpy(), batch.targets[scored].numpy()
            sizes = np.ones(len(nats))
            if self.byte_lengths is not None:
                sizes = self.byte_lengths[targets].clip(min=1)  # end-of-text counts as a byte
            columns = np.stack([nats, np.ones(len(nats)), sizes])
            everything += columns.sum(1)
            bucket = np.digitize(batch.layout.position[scored].numpy(), self.buckets) - 1
            for total, column in zip(suffix, columns * batch.in_suffix[scored].numpy()):
                total += np.bincount(bucket, column, len(self.buckets))
        for total in (everything, suffix):
            scorer.machine.sum(torch.from_numpy(total))
        return everything, suffix
