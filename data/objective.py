"""What is trained on: the prefix that each piece is read with, and the targets that carry loss."""

import inspect
from dataclasses import dataclass

import numpy as np

from config import Config
from data.packing import Row, Rows
from masks import MASKS
from system.errors import UserError

EVERY_PREFIX = "every_prefix"
NOT_INHERITED = {"suffix_loss": False}  # by a run that starts from another's weights


@dataclass(frozen=True)
class Objective:
    """With none of these set, every token is a target and no piece has a prefix."""

    reads_prefix: bool  # the mask shows the text before a piece's split in both directions
    suffix_only: bool  # only the targets from the split on carry loss
    stride: int  # each piece is copied for P = 1, 1 + stride, ..., with `stride` targets a copy

    @classmethod
    def of(cls, cfg: Config) -> "Objective":
        if EVERY_PREFIX not in cfg.pattern:
            rules = (MASKS[name] for name in cfg.pattern if name in MASKS)
            has_prefix = any("P" in inspect.signature(rule).parameters for rule in rules)
            return cls(has_prefix, has_prefix or cfg.suffix_loss, stride=0)
        if cfg.suffix_loss or not cfg.document_mask:
            raise UserError(
                "mask=every_prefix packs copies of each document and picks its own targets: "
                "it needs document_mask=true and suffix_loss=false"
            )
        return cls(reads_prefix=False, suffix_only=False, stride=cfg.stride)

    def ignored_settings(self) -> list[str]:
        ignored = [] if self.stride else ["stride"]
        return [*ignored, "suffix_loss"] if self.reads_prefix else ignored

    def training_rows(self, rows: list[Row]) -> list[Row]:
        return prefix_at_split(rows) if self.suffix_only else rows

    def suffix_rows(self, rows: list[Row]) -> list[Row] | None:
        """The rows for val_loss, if they are not read as those for val_loss_all are."""
        return prefix_at_split(rows) if self.reads_prefix else None

    def copied(self, rows: list[Row], size: int) -> list[Row]:
        """The rows that the model runs on. They hold each target of the given rows once."""
        if not self.stride or not any(rows):
            return rows
        copies = [
            piece._replace(prefix=P, length=min(P - 1 + self.stride, piece.length))
            for row in rows
            for piece in row
            for P in range(1, piece.length + 1, self.stride)
        ]
        return list(Rows(np.array(copies), size))

    def decoding_prefix(self, length: int, generated: int) -> tuple[int, int | None]:
        """The P of a context that ends in generated tokens, and up to what length that P holds."""
        if not self.stride:
            return max(1, length - generated), None
        P = length - (length - 1) % self.stride
        return P, P - 1 + self.stride


def prefix_at_split(rows: list[Row]) -> list[Row]:
    """The text before each piece's split becomes its prefix, if any target follows."""
    return [[p._replace(prefix=p.split) if p.split <= p.length else p for p in row] for row in rows]
