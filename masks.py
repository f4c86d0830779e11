"""What each attention mask means. `python masks.py` draws them.

A mask is one function that says whether query q may see key k. Both count from the start of the
query's piece: a document, or a `block_size` part of a longer one. It may also ask for
    W   the `window` setting
    P   the length of the piece's prefix; a mask that does is scored only from q = P - 1 on.
The arguments are tensors, so write `&`, `|` and `~`. Kernels, skipped tiles, the KV cache, the
leak check and the pictures all follow from the function: a new mask needs no other edit.
"""

from collections.abc import Callable

from torch import Tensor

Rule = Callable[..., Tensor]
MASKS: dict[str, Rule] = {}


def mask(rule: Rule) -> Rule:
    """Makes a function available as --mask=its_name."""
    MASKS[rule.__name__] = rule
    return rule


@mask
def causal(q: Tensor, k: Tensor) -> Tensor:
    return k <= q


@mask
def window(q: Tensor, k: Tensor, W: int) -> Tensor:
    return (k <= q) & (q - k < W)


@mask
def prefix(q: Tensor, k: Tensor, P: Tensor) -> Tensor:
    return (k <= q) | (k < P)


# The same rule on other data: a copy of each piece for P = 1, 1 + stride, ... (data/objective.py).
MASKS["every_prefix"] = prefix


if __name__ == "__main__":
    from attention.picture import main

    main()
