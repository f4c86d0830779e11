"""Running the model over rows, for training and for validation alike."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from analysis import keys_per_query
from attention import Attention
from config import Config
from data.batches import Batch, count_tokens, every_prefix, micro_batches, prefix_at_split
from data.packing import Piece, Row, TrainingRows
from data.shards import Corpus
from machine import Machine, send
from model import GPT


class Scorer:
    def __init__(self, model: GPT, attention: Attention, cfg: Config, machine: Machine) -> None:
        self.model, self.attention, self.cfg, self.machine = model, attention, cfg, machine
        self.copies = "every_prefix" in cfg.pattern
        self.reads_split = attention.has_prefix and not self.copies
        self.batch_size = cfg.micro_batch_size
        if not self.copies:
            self.batch_size = min(self.batch_size, -(-cfg.global_batch_size // machine.world_size))
        self.loss = model.loss
        if machine.compile:
            self.loss = torch.compile(model.loss, fullgraph=attention.traceable)

    def batches(self, corpus: Corpus, rows: list[Row]) -> Iterator[Batch]:
        """This rank's share of the rows, in micro-batches."""
        cfg, machine = self.cfg, self.machine
        rows = rows[machine.rank :: machine.world_size]
        if self.copies:
            rows = every_prefix(rows, cfg.stride, cfg.block_size)
        return micro_batches(corpus, rows, cfg.block_size, self.batch_size, static=machine.compile)

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss of a micro-batch, and each position's part of it."""
        positions = batch.layout.position
        if not self.cfg.document_mask:
            positions = torch.arange(positions.shape[1]).repeat(len(positions), 1)
        inputs, positions, targets = (
            send(x, self.machine.device) for x in (batch.inputs, positions, batch.targets)
        )
        attends = self.attention.plan(batch.layout)
        with self.machine.autocast():
            return self.loss(inputs, positions, attends, targets)

    def warm_up(self, corpus: Corpus) -> None:
        """Compiles the forward and backward pass, so that this is not counted as training time."""
        self.machine.say("compiling the model")
        rows = [[Piece(0, 1, 1)] * min(2, self.cfg.block_size)] * self.machine.world_size
        self(next(self.batches(corpus, rows)))[0].backward()

    def share_of_peak(self, corpus: Corpus, stream: TrainingRows) -> float:
        """The MFU of one token a second, counting real tokens and the pairs that masks allow."""
        cfg, machine, masks = self.cfg, self.machine, self.attention.masks
        if not machine.peak_flops or machine.rank:
            return 0.0
        rows = copy.copy(stream).take(cfg.global_batch_size)
        rows = prefix_at_split(rows) if self.reads_split else rows
        matrices = [p for p in self.model.blocks.parameters() if p.ndim == 2]
        per_token, flops = 6 * sum(p.numel() for p in [*matrices, self.model.head_weight]), 0.0
        for batch in self.batches(corpus, rows):
            keys = {mask: keys_per_query(mask, batch.layout, batch.real) for mask in set(masks)}
            pairs = sum(keys[mask] for mask in masks)
            flops += int(batch.real.sum()) * (per_token + 12 * cfg.n_embd * pairs)
        own_tokens = count_tokens(rows[:: machine.world_size])
        return flops / own_tokens / (machine.peak_flops * machine.world_size)
