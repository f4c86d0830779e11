"""Runs a rule once for a whole region of (q, k, P), to learn what holds all over it.

The region is convex and given by its corners. A sum of multiples of q, k and P is least and
greatest at corners, so a comparison that holds at every corner holds everywhere. All else is
unknown, which often does not matter: false & unknown is false.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from attention.rule import VARYING, Mask


class Symbol:
    device, dtype = torch.device("cpu"), torch.int32

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "out" in (kwargs or {}) or in_place(function.__name__):
            raise TypeError("a change in place cannot be followed")
        if function.__name__ in ("__and__", "__or__"):  # with a tensor on the left
            return getattr(args[1], function.__name__)(args[0])
        if function is torch.where and len(args) == 3:
            a, b = truth(args[1]), truth(args[2])
            return Truth(a) if a is not None and a == b else UNKNOWN
        return UNKNOWN

    def __bool__(self) -> bool:
        raise TypeError("a branch cannot be taken for a whole region")

    def __and__(self, other: Any) -> Any:
        both = {truth(self), truth(other)}
        return Truth(False) if False in both else Truth(True) if both == {True} else UNKNOWN

    def __or__(self, other: Any) -> Any:
        both = {truth(self), truth(other)}
        return Truth(True) if True in both else Truth(False) if both == {False} else UNKNOWN

    def __invert__(self) -> Any:
        return UNKNOWN if truth(self) is None else Truth(not truth(self))

    def unknown(self, *args: Any, **kwargs: Any) -> Any:
        return UNKNOWN

    def __getattr__(self, method: str) -> Any:
        if in_place(method):
            raise AttributeError("a change in place cannot be followed")
        return self.unknown

    __rand__, __ror__ = __and__, __or__
    __floordiv__ = __truediv__ = __mod__ = __pow__ = __xor__ = __lshift__ = __rshift__ = unknown
    __rfloordiv__ = __rtruediv__ = __rmod__ = __rpow__ = __rlshift__ = __rrshift__ = unknown
    __abs__ = __eq__ = __ne__ = __getitem__ = __neg__ = unknown
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = unknown
    __iter__ = None


class Truth(Symbol):
    def __init__(self, value: bool) -> None:
        self.value = value


class Sum(Symbol):
    """By its values at the corners, which are NaN if it is unknown."""

    def __init__(self, corners: Any) -> None:
        self.corners = np.asarray(corners, dtype=np.float64)

    def __add__(self, other: Any) -> "Sum":
        return Sum(self.corners + corners(other))

    def __mul__(self, other: Any) -> "Sum":
        return UNKNOWN if isinstance(other, Symbol) else Sum(self.corners * corners(other))

    def __neg__(self) -> "Sum":
        return Sum(-self.corners)

    def __sub__(self, other: Any) -> "Sum":
        return Sum(self.corners - corners(other))

    def __rsub__(self, other: Any) -> "Sum":
        return -(self - other)

    def __lt__(self, other: Any) -> Symbol:
        gap = (self - other).corners
        return Truth(True) if (gap < 0).all() else Truth(False) if (gap >= 0).all() else UNKNOWN

    def __gt__(self, other: Any) -> Symbol:
        return other - self < 0

    def __le__(self, other: Any) -> Symbol:
        return ~(self > other)

    def __ge__(self, other: Any) -> Symbol:
        return ~(self < other)

    def __eq__(self, other: Any) -> Any:
        return (self <= other) & (self >= other)

    __radd__, __rmul__ = __add__, __mul__


UNKNOWN = Sum(np.nan)


def in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def corners(x: Any) -> Any:
    return x.corners if isinstance(x, Sum) else np.nan if isinstance(x, Symbol) else float(x)


def truth(x: Any) -> bool | None:
    if isinstance(x, torch.Tensor) and x.dtype == torch.bool and x.ndim == 0:
        return bool(x)
    return x.value if isinstance(x, Truth) else x if isinstance(x, bool) else None


def throughout(mask: Mask, region: Sequence[tuple], progress: float | None) -> bool | None:
    """What the rule says all over a region with these (q, k) or (q, k, P) corners, if sure."""
    given: dict[str, Any] = dict.fromkeys(VARYING, UNKNOWN)
    given |= zip("qkP", map(Sum, zip(*region)))
    if progress is not None:
        given["progress"] = torch.tensor(progress, dtype=torch.float32)
    try:
        return truth(mask.says(**given))
    except Exception:  # a rule may do anything that works on tensors
        return None
