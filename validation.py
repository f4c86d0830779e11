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
from system import ops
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
        accuracy = {}
        if self.held_out.corpus.pairs is not None:
            accuracy["val_exact_match"] = self.exact_match(
                model, rows or self.held_out.rows, progress
            )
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
        return metrics | accuracy | {"val_loss_by_position": by_position}

    def parts(self, rows: list[Row]) -> Iterator[Batches]:
        n = max(self.cfg.global_batch_size, self.cfg.micro_batch_size * self.machine.world_size)
        corpus = self.held_out.corpus
        parts = (rows[i : i + n] for i in range(0, len(rows), n))
        return ahead(Batches(corpus, part, self.cfg, self.machine) for part in parts)

    def batches(self, rows: list[Row]) -> Iterator[Batch]:
        return (batch for part in self.parts(rows) for batch in part)

    @torch.no_grad()
    def exact_match(self, model: GPT, rows: list[Row], progress: float) -> float:
        """Greedy decoding gives an answer just if each of its targets is the likeliest token."""
        if not self.cfg.document_mask:  # sampling shows a prompt no neighbours
            rows = [[piece] for row in rows for piece in row]
        wrong = torch.zeros((), dtype=torch.float64)
        for part in self.parts(rows):
            if self.machine.signal:
                break
            missed = set()
            for batch in part:
                guesses = self.likeliest(model, batch, progress)
                targets, pieces = batch.targets.cpu()[batch.in_suffix], batch.piece[batch.in_suffix]
                missed |= set(pieces[guesses != targets].tolist())
            wrong += len(missed)
        return 1 - self.machine.sum(wrong).item() / sum(map(len, rows))

    def likeliest(self, model: GPT, batch: Batch, progress: float) -> torch.Tensor:
        """The token for each target in a suffix, of those that sampling may draw."""
        assert self.byte_lengths is not None  # pairs are always our own shards
        unused = torch.from_numpy(self.byte_lengths == 0).to(self.machine.device)
        unused[self.held_out.corpus.end] = False
        attends = self.attention.plan(batch.layout.at(progress))
        with self.machine.autocast():
            states = model.states(batch.inputs, batch.positions, attends)
            chunks = states[batch.in_suffix].split(ops.CHUNK)
            logits = (model.logits(x)[:, : len(unused)] for x in chunks)
            return torch.cat([x.masked_fill(unused, -torch.inf).argmax(-1) for x in logits]).cpu()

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
