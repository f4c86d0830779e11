"""Paired t-tests, corrected together so that at most 5% of tables make any false claim."""

from fractions import Fraction
from math import lcm
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtr, stdtrit

ALPHA = 0.05
ROUNDING = 1e-6  # runs that compute the same thing may differ by this much


class Estimate(NamedTuple):
    """A mean over two or more seeds, with its standard error."""

    mean: float
    error: float
    seeds: int

    @classmethod
    def of(cls, values: list[float], least_spread: float = ROUNDING) -> "Estimate":
        # Each has its own spread: arms differ too much in theirs to share one, as Dunnett's would.
        spread = max(stdev(values), least_spread)
        return cls(fmean(values), spread / len(values) ** 0.5, len(values))

    def p_value(self) -> float:
        return float(2 * stdtr(self.seeds - 1, -abs(self.mean) / self.error))

    def half_width(self, alpha: float = ALPHA) -> float:
        return float(stdtrit(self.seeds - 1, 1 - alpha / 2) * self.error)


def holm(estimates: list[Estimate]) -> list[float]:
    """Each interval's half width at the level of its own step in Holm's procedure.

    So an interval leaves out zero just where the procedure rejects.
    """
    widths, left = [0.0] * len(estimates), len(estimates)
    for i in sorted(range(len(estimates)), key=lambda i: estimates[i].p_value()):
        widths[i] = estimates[i].half_width(ALPHA / left)
        if abs(estimates[i].mean) > widths[i]:
            left -= 1
    return widths


def one_example(shares: list[float]) -> float:
    """The step in which these shares of a count move."""
    return 1 / lcm(*(Fraction(share).limit_denominator(10**6).denominator for share in shares))
