"""The proof that a rule shows no query its target, for every q, k, P, head, token and step."""

import random
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from attention.rule import Mask
from attention.symbolic import throughout
from system.errors import UserError

Points = dict[str, Tensor]  # a rule's varying arguments, which broadcast
MOST_POINTS = 2**31  # that are tried one by one: a few seconds


def scattered(mask: Mask) -> Iterator[Points]:
    """Points from all over a rule's domain, the same on every machine."""
    T, n, draw = mask.size, 2**15 if mask.reads_tokens else 2**13, np.random.RandomState(0).randint
    for progress in np.linspace(0, 1, 9) if mask.asks("progress", "q_token", "k_token") else [1.0]:
        q, reach = draw(T, size=n), 2 ** draw(T.bit_length() + 1, size=n)
        k = (q + draw(-reach, reach)).clip(0 if mask.document_mask else q - T + 1, T - 1)
        columns = {"q": q, "k": k, "P": draw(1, T + 1, n), "h": draw(mask.heads, size=n)}
        for name in ("q_token", "k_token"):
            columns[name] = draw(np.where(draw(4, size=n), 2**16, 257))
        points = {name: torch.from_numpy(column).int() for name, column in columns.items()}
        yield points | {"progress": torch.tensor(progress, dtype=torch.float32)}


def every_later_key(mask: Mask) -> Iterator[Points]:
    index, h = torch.arange(mask.size, dtype=torch.int32), torch.arange(mask.heads).int()
    prefixes = range(1, mask.size) if mask.asks("P") else [1]
    for P, q in product(prefixes, index.split(max(1, 2**20 // mask.size))):
        k = index[max(int(q[0]) + 1, P) :]
        yield {"q": q[:, None], "k": k, "P": torch.tensor(P).int(), "h": h[:, None, None]}


def random_state() -> tuple:
    numpy: tuple = np.random.get_state()  # type: ignore[assignment]
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy[1].tobytes(), numpy[2]


def evaluate(mask: Mask, points: Points) -> Tensor:
    try:
        visible = mask.says(**points)
        if visible.dtype != torch.bool:
            raise TypeError(f"it gives {visible.dtype}, not truth values")
        return visible
    except Exception as error:
        hint = (
            "; on tensors, write &, | and ~ for and, or and not"
            if "ambiguous" in str(error)
            else ""
        )
        raise UserError(f"`{mask.name}` in masks.py failed ({error}){hint}") from None


def require_none(mask: Mask, points: Points, wrong: Tensor, problem: str, way_out: str) -> None:
    if wrong.any():
        wrong, *columns = torch.broadcast_tensors(wrong, *points.values())
        at = {name: f"{column[wrong][0]:g}" for name, column in zip(points, columns)}
        more = "".join(f", {name} = {at[name]}" for name in mask.varying if name not in "qk")
        raise UserError(
            f"under mask={mask.name}, query {at['q']} {problem} (key {at['k']}{more}); "
            f"in masks.py, {way_out}"
        )


def require_hidden_targets(mask: Mask, points: Points) -> None:
    target = points["k"] > points["q"]
    if mask.asks("P"):
        target = target & (points["k"] >= points["P"])
    way_out = "allow only k <= q, or k < P in a prefix"
    require_none(mask, points, evaluate(mask, points) & target, "sees a target", way_out)


def require_function(mask: Mask, points: Points) -> None:
    """Its answer for a point must not depend on chance, on time or on the other points."""
    state, first = random_state(), evaluate(mask, points)
    some = torch.arange(len(points["q"]) // 2).flip(0)
    again = evaluate(mask, {name: x[some] if x.ndim else x for name, x in points.items()})
    if random_state() != state or not torch.equal(first[some] if first.ndim else first, again):
        raise UserError(
            f"`{mask.name}` in masks.py is not deterministic: its answer for a query and a key "
            "must follow from its arguments for that pair alone; for a random pattern, hash q and k"
        )


@cache
def prove(mask: Mask, steps: int) -> None:
    """Raises unless the rule is sound for rows of its size, all through a run of `steps`."""
    for points in scattered(mask):
        require_function(mask, points)
        require_hidden_targets(mask, points)
        own = points | {"k": points["q"], "k_token": points["q_token"]}
        require_none(mask, own, ~evaluate(mask, own), "cannot see itself", "allow k == q")

    last = mask.size - 1
    targets = [(0, 1, 1), *product((0, last - 1), [last], (1, last))]  # k > q and k >= P
    if last == 0 or throughout(mask, targets, None) is False:
        return
    schedule = (step / max(steps, 1) for step in range(steps + 1))
    if mask.asks("progress") and all(throughout(mask, targets, at) is False for at in schedule):
        return
    count = mask.size ** (3 if mask.asks("P") else 2) * mask.heads
    if count > MOST_POINTS or mask.reads_tokens or mask.asks("progress"):
        causal = "((k <= q) | (k < P))" if mask.asks("P") else "(k <= q)"
        raise UserError(
            f"`{mask.name}` in masks.py may show a target: its form does not rule that out, and "
            f"there are too many cases to try; write it as {causal} & (...), "
            "of operators and torch functions that change nothing in place"
        )
    for points in every_later_key(mask):
        require_hidden_targets(mask, points)
