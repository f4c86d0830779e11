"""What each attention mask means. `python masks.py` draws them.

A mask is one function that says whether query q may see key k. Both count from the start of the
query's piece: a document, or a `block_size` part of a longer one. It may also ask, by name, for
    W                 this layer's `window` setting
    P                 the length of the piece's prefix; it is then scored only from q = P - 1 on
    h, H              the head, and the number of heads
    layer             counted from 0
    progress          how far training has come, from 0 to 1
    q_token, k_token  the token ids at q and at k
or for a setting in config.py, such as block_size. An argument with a default is a new setting.
Those marked Tensor below are tensors, so write `&`, `|` and `~`. Kernels, skipped tiles, the KV
cache, the leak check and the pictures all follow from the function: it needs no other edit.
"""

from collections.abc import Callable

import torch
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


@mask
def sinks(q: Tensor, k: Tensor, W: int, n_sinks: int = 4) -> Tensor:
    """A window, and the first few tokens (StreamingLLM)."""
    return (k <= q) & ((q - k < W) | ((k >= 0) & (k < n_sinks)))


@mask
def dilated(q: Tensor, k: Tensor, W: int, dilation: int = 2) -> Tensor:
    """W keys with gaps between them (Sparse Transformer, Longformer)."""
    return (k <= q) & (q - k < W * dilation) & (q % dilation == k % dilation)


@mask
def chunked(q: Tensor, k: Tensor, W: int) -> Tensor:
    """Causal inside each chunk of W tokens (Llama 4)."""
    return (k <= q) & (q // W == k // W)


@mask
def half_heads(q: Tensor, k: Tensor, W: int, h: Tensor, H: int) -> Tensor:
    """The first half of the heads see everything, and the rest a window (DuoAttention)."""
    return (k <= q) & ((q - k < W) | (2 * h < H))


@mask
def widening(q: Tensor, k: Tensor, W: int, layer: int) -> Tensor:
    """Each layer's window is W wider than that of the layer below (after MSWA)."""
    return (k <= q) & (q - k < W * (layer + 1))


@mask
def growing(q: Tensor, k: Tensor, W: int, block_size: int, progress: Tensor) -> Tensor:
    """A window that grows in training from W to the whole row (SkyLadder, modded-nanogpt)."""
    return (k <= q) & (q - k < torch.clamp(progress * block_size, min=W))


@mask
def separators(q: Tensor, k: Tensor, W: int, k_token: Tensor, separator: int = 10) -> Tensor:
    """A window, and every separator (SepLLM). A newline is 10 in bytes, and 198 in gpt2."""
    return (k <= q) & ((q - k < W) | (k_token == separator))


if __name__ == "__main__":
    from attention.picture import main

    main()
