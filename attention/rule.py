"""A rule from masks.py, bound to what it asks for and applied to a packed batch."""

import inspect
from typing import Any

import torch
from torch import Tensor

from config import EXPERIMENT, SETTINGS, Config, Setting
from data.layout import Layout
from masks import MASKS
from system import values
from system.errors import UserError

VARYING = ("q", "k", "P", "h", "progress", "q_token", "k_token")  # given as tensors, at each call
FIXED = ("W", "H", "layer")


def settings_of(name: str) -> dict[str, Setting]:
    """A rule's own settings: its arguments that have a default."""
    found = {}
    for arg in inspect.signature(MASKS[name]).parameters.values():
        if arg.default is not arg.empty and arg.name not in VARYING:
            untyped = arg.annotation in (arg.empty, Tensor) or isinstance(arg.annotation, str)
            kind = values.kind_of(arg.default) if untyped else arg.annotation
            found[arg.name] = Setting(
                arg.name, kind, arg.default, arg.default, "mask", f"of {name}"
            )
    return found


def all_settings() -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for name in MASKS:
        for key, s in settings_of(name).items():
            # Where rules give one name several types, it stays text until the rule is known.
            found[key] = s if found.get(key, s).type == s.type else s._replace(type=str)
    return {key: s for key, s in found.items() if key not in FIXED} | SETTINGS


def settings_in_use(cfg: Config) -> dict[str, Any]:
    """The value of each setting of the rules that `mask` names."""
    found: dict[str, Any] = {}
    for name in cfg.pattern:
        if name not in MASKS:
            raise UserError(f"mask={name} is not in masks.py, which has {', '.join(MASKS)}")
        for key, s in settings_of(name).items():
            if key in SETTINGS or key in FIXED:
                raise UserError(
                    f"`{name}` in masks.py gives {key} a default, but that is a setting "
                    "already; leave the default out to get its value, or rename it"
                )
            value = s.restored(cfg.of_rules[key]) if key in cfg.of_rules else s.default
            if isinstance(value, int) and abs(value) >= 2**31:
                raise UserError(f"{key}={value} is impossible: a rule computes in 32 bits")
            if found.setdefault(key, value) != value:
                raise UserError(f"the rules in mask={cfg.mask} differ on {key}; give --{key}")
    return found


class Mask:
    """One layer's rule, with its settings. Equal masks share their plans and what is known."""

    def __init__(self, cfg: Config, layer: int = 0) -> None:
        self.name = cfg.pattern[layer % len(cfg.pattern)]
        self.size, self.document_mask = cfg.block_size, cfg.document_mask
        known = cfg.group(*EXPERIMENT) | settings_in_use(cfg)
        del known["seed"]  # a mask must be the same for every seed, and when sampling
        known |= {"W": cfg.windows[layer % len(cfg.windows)], "H": cfg.n_head, "layer": layer}
        self.rule = MASKS[self.name]
        asked = inspect.signature(self.rule).parameters
        for arg in asked.values():
            by_name = arg.kind in (arg.POSITIONAL_OR_KEYWORD, arg.KEYWORD_ONLY)
            if not by_name or arg.name not in (*VARYING, *known):
                raise UserError(
                    f"`{self.name}` in masks.py asks for {arg}, which is none of "
                    f"{', '.join(VARYING + FIXED)}; give it a default to make it a setting"
                )
        self.varying = [name for name in asked if name in VARYING]
        self.fixed = {name: known[name] for name in asked if name not in VARYING}
        self.heads = cfg.n_head if self.asks("h") else 1  # that may differ
        self.reads_tokens = self.asks("q_token", "k_token")
        self.key = self.name, self.rule, repr(self.fixed), self.heads, self.size, self.document_mask

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def asks(self, *names: str) -> bool:
        return any(name in self.varying for name in names)

    def says(self, **given: Any) -> Tensor:
        """The rule as it is written."""
        return self.rule(**self.fixed, **{name: given[name] for name in self.varying})

    def allows(self, q: Tensor, k: Tensor, **given: Any) -> Tensor:
        """The rule, held to what attention/proof.py shows of it: that it hides every target."""
        last = torch.maximum(q, given["P"] - 1) if self.asks("P") else q
        return self.says(q=q, k=k, **given) & (k <= last)

    def sees(self, layout: Layout, row: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The rule on a packed batch, inside the document mask. `query` and `key` index a row."""
        q = layout.position[row, query]
        k = key - (query - q)
        given = {"h": h, "progress": layout.progress}
        if self.asks("P"):
            given["P"] = layout.prefix[row, query]
        if self.reads_tokens:
            given |= {"q_token": layout.token[row, query], "k_token": layout.token[row, key]}
        visible = self.allows(q, k, **given)
        # Any key beyond the piece's end is beyond q and P too, and so is hidden already.
        return visible & (k >= 0) if self.document_mask else visible

    def grid(self, layout: Layout, rows: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """(rows, heads, queries, keys)"""
        h = torch.arange(self.heads, dtype=torch.int32, device=keys.device)[:, None, None]
        visible = self.sees(layout, rows[:, None, None, None], h, queries[:, None], keys)
        return visible.expand(len(rows), self.heads, len(queries), len(keys))

    def dense(self, layout: Layout) -> Tensor:
        """(B, heads, T, T): true where a query, down, may see a key, across."""
        rows, index = (
            torch.arange(n, device=layout.position.device) for n in layout.position.shape
        )
        return self.grid(layout, rows, index.int(), index.int())
