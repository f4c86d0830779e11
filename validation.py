"""Scoring every mask on the same targets."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from attention.plan import Attention
from config import Config
from data.batches import Batch, Batches, ahead
from data.heldout import HeldOut
from data.objective import Objective
from data.packing import Row
from data.prepare import Data
from model import GPT
from system.errors import UserError
from system.machine import Machine, seed_everything


class Validation:
    def __init__(self, data: Data, attention: Attention, cfg: Config, machine: Machine) -> None:
        self.attention, self.cfg, self.machine = attention, cfg, machine
        self.held_out, self.byte_lengths = HeldOut(data, cfg), data.byte_lengths
        # The first position of each bucket of val_loss_by_position: 0, 8, 16, 32, ...
        self.buckets = [0, *(2**i for i in range(3, (cfg.block_size - 1).bit_length()))]

    def evaluate(self, model: GPT, progress: float) -> dict[str, Any]:
        """The validation metrics, or none if a signal asked a rank to stop meanwhile."""
        seed_everything(0)
        model.eval()
        everything, suffix = self.totals(model, self.held_out.rows, progress)
        if rows := Objective.of(self.cfg).suffix_rows(self.held_out.rows):
            _, suffix = self.totals(model, rows, progress)
        model.train()
        if self.machine.agree(bool(self.machine.signal)):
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

    def batches(self, rows: list[Row]) -> Iterator[Batch]:
        n = max(self.cfg.global_batch_size, self.cfg.micro_batch_size * self.machine.world_size)
        corpus = self.held_out.corpus
        parts = (rows[i : i + n] for i in range(0, len(rows), n))
        for batches in ahead(Batches(corpus, part, self.cfg, self.machine) for part in parts):
            yield from batches

    @torch.no_grad()
    def totals(self, model: GPT, rows: list[Row], progress: float) -> tuple[np.ndarray, np.ndarray]:
        """Nats, targets and bytes: (3,) over all targets, and (3, buckets) over the suffixes."""
        everything, suffix = np.zeros(3), np.zeros((3, len(self.buckets)))
        for batch in self.batches(rows):
            if self.machine.signal:
                break
            attends = self.attention.plan(batch.layout.at(progress))
            with self.machine.autocast():
                _, each = model(batch.inputs, batch.positions, attends, batch.targets)
            scored = batch.targets.cpu() >= 0
            nats, targets = each.cpu()[scored].numpy(), batch.targets.cpu()[scored].numpy()
            sizes = np.ones(len(nats))
            if self.byte_lengths is not None:
                sizes = self.byte_lengths[targets].clip(min=1)  # end-of-text counts as a byte
            columns = np.stack([nats, np.ones(len(nats)), sizes])
            everything += columns.sum(1)
            bucket = np.digitize(batch.layout.position[scored].numpy(), self.buckets) - 1
            for total, column in zip(suffix, columns * batch.in_suffix[scored].numpy()):
                total += np.bincount(bucket, column, len(self.buckets))
        for total in (everything, suffix):
            self.machine.sum(torch.from_numpy(total))
        return everything, suffix
