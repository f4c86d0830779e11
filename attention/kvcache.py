"""Decoding one token at a time, under the mask that training uses."""

import heapq
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import facts
from attention.facts import TILE
from attention.kernels import plan_tiled
from attention.rule import Mask
from attention.tiles import without_cudnn
from data.layout import Layout
from model import GPT, Attend
from system.machine import autocast, require_memory


def last_readers(mask: Mask, prefix: int, size: int, progress: float) -> Tensor:
    """For each key, the last query that sees it. Tokens to come are unknown, and may need any."""
    last = torch.full((size,), size if mask.reads_tokens else -1, dtype=torch.int32)
    for lo in reversed(range(0, size, TILE)):
        q = facts.span(lo, min(lo + TILE, size))
        unread = np.flatnonzero(last.numpy()[: lo + len(q)] < 0)
        if len(unread):
            k = torch.from_numpy(facts.candidates(mask, lo, unread, progress)).int()
            seen = facts.in_piece(mask, q, k, progress, prefix).any(0)
            last[k] = torch.where(seen, q[:, None], -1).amax(0)
    return last


def assign_slots(last_reader: Tensor) -> Tensor:
    """A cache slot for each position. A key gives its slot up once no later query can see it."""
    slots: list[int] = []
    held: list[tuple[int, int]] = []  # a heap of (last reader, slot)
    for position, until in enumerate(last_reader.tolist()):
        slots.append(heapq.heappop(held)[1] if held and held[0][0] < position else len(held))
        heapq.heappush(held, (until, slots[-1]))
    return torch.tensor(slots)


class Slots:
    """Which position each slot holds, shared by the layers that have one mask."""

    def __init__(
        self, mask: Mask, prefix: int, filled: int, size: int, progress: float, device: torch.device
    ):
        slot_of = assign_slots(last_readers(mask, prefix, size, progress))
        held = torch.full((int(slot_of.max()) + 1,), -1)
        held.scatter_reduce_(0, slot_of[:filled], torch.arange(filled), "amax")
        self.mask, self.slot_of, self.held = mask, slot_of.to(device), held.to(device)
        given = facts.scalars(mask.heads, prefix, progress)
        self.given = {name: value.to(device) for name, value in given.items()}

    def advance(self, position: Tensor, text: Tensor, in_use: int) -> None:
        self.slot = self.slot_of[position]
        held = self.held.index_copy_(0, self.slot, position)[:in_use]
        if self.mask.reads_tokens:
            text = text[:, None, None].int()
            self.given |= {"q_token": text[..., position], "k_token": text[..., held]}
        # In 32 bits, as in training, where a hash of q and k wraps around.
        visible = self.mask.allows(position.int(), held.int(), **self.given) & (held >= 0)
        self.bias = torch.where(visible, 0.0, -torch.inf).view(-1, self.mask.heads, len(held))


class Decoder:
    """Reads a context of (B, T) tokens at once, then takes single tokens, up to `size` in all."""

    def __init__(
        self,
        model: GPT,
        masks: list[Mask],
        context: Tensor,
        prefix: int,
        size: int,
        progress: float,
    ):
        T, device = context.shape[1], context.device
        self.model, self.masks, self.length, self.size = model, masks, T, size
        self.dtype = next(m.weight.dtype for m in model.modules() if isinstance(m, nn.Linear))
        slots = {mask: Slots(mask, prefix, T, size, progress, device) for mask in set(masks)}
        self.distinct, self.slots = list(slots.values()), [slots[mask] for mask in masks]
        held = (
            sum(len(slots.held) for slots in self.slots) * model.cfg.kv_heads * model.cfg.head_dim
        )
        each = 2 * held * self.dtype.itemsize + 16 * (T * model.cfg.n_embd + model.vocab_size)
        what = f"num_samples={len(context)} with {size} tokens of prompt and max_new_tokens"
        require_memory(len(context) * each, device, what)
        self.cache: dict[int, list[Tensor]] = {}  # for each layer, k and v: (B, heads, slots, D)
        self.text = F.pad(context, (0, size - T))
        self.reads_tokens = any(mask.reads_tokens for mask in masks)
        self.tokens, self.position = context[:, -1:].clone(), torch.tensor([T], device=device)
        self.graph: torch.cuda.CUDAGraph | None = None

        # One plan serves all rows, unless it follows their tokens.
        rows = context if self.reads_tokens else context[:1]
        layout = Layout.of(torch.full((len(rows),), T), torch.full((len(rows),), prefix), T)
        layout = layout.holding(rows).at(progress)
        plans = {mask: plan_tiled(mask, layout, device) for mask in slots}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            kept = self.slots[layer].held.clamp(min=0)  # an empty slot is never visible
            self.cache[layer] = [x[:, kept].transpose(1, 2).contiguous() for x in (k, v)]
            return plans[masks[layer]](q, k, v)

        attends = [partial(attend, layer) for layer in range(len(masks))]
        self.run(context, torch.arange(T, device=device)[None], attends)

    def run(self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend]) -> None:
        with autocast(tokens.device, self.dtype), without_cudnn():
            states = self.model.states(tokens, positions, attends)
        self.logits = self.model.logits(states[:, -1])

    def feed(self, tokens: Tensor) -> None:
        """Appends (B, 1) tokens, and updates `logits`."""
        self.tokens.copy_(tokens)
        self.position.fill_(self.length)
        self.length += 1
        if not self.graph and (not tokens.is_cuda or self.size - self.length < 16):
            return self.step(in_use=self.length)
        # Launching the kernels takes longer than running them, so record a step and replay it.
        if not self.graph:
            self.step(in_use=self.size)  # warms the libraries up, and is safe to repeat
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.step(in_use=self.size)
        self.graph.replay()

    def step(self, in_use: int) -> None:
        if self.reads_tokens:
            self.text.index_copy_(1, self.position, self.tokens)
        for slots in self.distinct:
            slots.advance(self.position, self.text, in_use)
        attends = [partial(self.attend, layer) for layer in range(len(self.masks))]
        self.run(self.tokens, self.position[None], attends)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        slots = self.slots[layer]
        (keys, values), in_use = self.cache[layer], slots.bias.shape[-1]
        k = keys.index_copy_(2, slots.slot, k.transpose(1, 2)).narrow(2, 0, in_use)
        v = values.index_copy_(2, slots.slot, v.transpose(1, 2)).narrow(2, 0, in_use)
        # The heads that share a key head stand where a row's queries would, and so read it once.
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        heads = min(slots.mask.heads, k.shape[1])
        bias = slots.bias.view(len(slots.bias), heads, -1, in_use).to(q.dtype)
        return F.scaled_dot_product_attention(grouped, k, v, bias).reshape(q.shape)
