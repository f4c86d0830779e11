"""Any run or open model, from Python, under the mask that it was trained with or another.

model = nanomask.load("out/demo/causal/seed1337", mask="window", window=64)
model.generate("def ", temperature=0)
"""

import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attention import facts, kernels
from attention.rule import all_settings
from config import keys
from data.batches import collate
from data.chunks import turns_of
from data.layout import Layout
from data.objective import Objective
from data.packing import Rows
from masks import mask
from model import Attend
from sample import generate
from store.settings import resolve
from system import cli, ops
from system.errors import UserError, say
from system.machine import Machine
from system.values import written

__all__ = ["Model", "UserError", "load", "mask"]

Text = str | Sequence[int]  # token ids are read as they are
Prompt = Text | Sequence[dict[str, str]]  # or a chat: each turn has a role and a content
DRAWING = "max_new_tokens", "num_samples", "temperature", "top_k", "top_p", "seed"
ROW, ROWS = 512, 8  # short texts are packed, and scored this many tokens at a time


def load(source: str | os.PathLike, **settings: Any) -> "Model":
    """`source` is what init_from takes, and `settings` are sample.py's, such as mask or device."""
    given = checked(settings, cli.SAMPLE_KEYS) | {"init_from": os.path.expanduser(source)}
    if not source:
        raise UserError("name a model: --init_from=RUN_DIR, a hub id or a folder")
    return Model(given)


def checked(settings: dict[str, Any], allowed: Sequence[str]) -> dict[str, Any]:
    known = all_settings()
    for key in settings:
        if key not in known or (key in keys() and key not in allowed):
            raise UserError(f"{key} is not a setting here; there are {', '.join(allowed)}")
    return {key: known[key].read(written(value)) for key, value in settings.items()}


class Model:
    """Made by `load`. In each method, the prompt is the prefix of a mask that has one."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.cfg, start = resolve(given, training=False)
        self.machine, self.tokenizer = Machine(self.cfg), start.tokenizer(self.cfg)
        # For a text on its own the document mask changes nothing, and it keeps packed ones apart.
        self.masks = facts.layer_masks(replace(self.cfg, document_mask=True))
        if "window" in given and not any({"W", "window"} & m.fixed.keys() for m in self.masks):
            say(f"window has no effect under mask={self.cfg.mask}; name a mask that has one")
        self.progress, self.is_ours = start.progress, bool(start.checkpoint)
        self.gpt = start.model(self.cfg, copy=False).to(self.machine.device).eval()
        ops.lay_out_for_decoding(self.gpt, self.machine.dtype)
        self.generated = 0  # tokens so far

    @property
    def leads(self) -> bool:
        """Our runs saw a lead before every document. Others are prompted as in transformers."""
        return self.is_ours or self.tokenizer.vocabulary.adds_lead

    @property
    def stops(self) -> set[int]:
        return {self.tokenizer.eot, *self.tokenizer.vocabulary.stops}

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that the model reads for this prompt."""
        if isinstance(prompt, str) and self.cfg.chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            ids, opened = self.tokenizer.prompt(prompt)
        elif any(isinstance(turn, dict) for turn in prompt):
            ids, opened = self.tokenizer.prompt(turns_of(prompt, "prompt"))
        else:
            ids, opened = np.array(self.continuation(prompt)), True
        needs_lead = (not opened and self.leads) or not len(ids)
        return [self.tokenizer.lead, *ids.tolist()] if needs_lead else ids.tolist()

    def continuation(self, text: Any) -> list[int]:
        if isinstance(text, str) and text:
            return self.tokenizer.encode(text, continues=True).tolist()
        with suppress(TypeError):
            ids = list(map(operator.index, text))
            if all(0 <= token < self.gpt.vocab_size for token in ids):
                return ids
        raise UserError(f"{text!r:.60} is not one text, or ids from 0 to {self.gpt.vocab_size - 1}")

    @torch.no_grad()
    def logits(self, prompt: Prompt, completion: Text = "") -> Tensor:
        """(tokens, vocabulary): at each token of both texts, the logits of the next one."""
        return self.gpt.logits(self.states(self.layout(prompt, completion))[0])

    @torch.no_grad()
    def attention(self, prompt: Prompt, completion: Text = "") -> Tensor:
        """(layers, heads, queries, keys): the weight that each query gives to each key."""
        layout, found = self.layout(prompt, completion), []

        def attend(visible: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            found.append(kernels.weights(q.float(), k.float(), visible.to(q.device))[0].cpu())
            return kernels.reference(q, k, v, visible.to(q.device))

        self.states(layout, [partial(attend, mask.dense(layout)) for mask in self.masks])
        return torch.stack(found)

    def score(self, prompt: Prompt, completion: Text) -> float:
        """The completion's log-probability in nats, with no end-of-text after it."""
        return self.score_all([(prompt, completion)])[0][0]

    @torch.no_grad()
    def score_all(self, pairs: Sequence[tuple[Prompt, Text]]) -> list[tuple[float, bool]]:
        """Each pair's `score`, and whether greedy decoding gives its completion. Packs them."""
        tokens, pieces, owner, most = [0, 0], [], {}, self.cfg.block_size  # padding reads two
        for i, (prompt, completion) in enumerate(pairs):
            if not (answer := self.continuation(completion)):
                continue
            if len(answer) > most:
                raise UserError(f"a completion of {len(answer)} tokens exceeds block_size={most}")
            text = self.newest(self.encode(prompt), most + 1 - len(answer)) + answer
            split, owner[len(tokens)] = len(text) - len(answer), i
            pieces.append([len(tokens), len(text) - 1, split, split])
            tokens += text
        totals, misses = np.zeros(len(pairs)), np.zeros(len(pairs))
        if pieces:
            lengths = [piece[1] for piece in pieces]
            size = min(most, max(*lengths, min(ROW, sum(lengths))))
            rows = Objective.of(self.cfg).copied(list(Rows(np.array(pieces), size)), size)
            stream, step = np.array(tokens), max(1, ROW * ROWS // size)
            cfg = replace(self.cfg, block_size=size)
            for at in range(0, len(rows), step):
                batch = collate(stream, rows[at : at + step], cfg, self.machine.device)
                states = self.states(batch.layout)[batch.in_suffix].split(ops.CHUNK)
                targets = batch.targets[batch.in_suffix].split(ops.CHUNK)
                starts = batch.piece[batch.in_suffix].split(ops.CHUNK)
                for logits, y, start in zip(map(self.gpt.logits, states), targets, starts):
                    whose = [owner[piece] for piece in start.tolist()]
                    each = logits.log_softmax(-1).gather(1, y[:, None])[:, 0]
                    np.add.at(totals, whose, each.tolist())
                    np.add.at(misses, whose, (logits.argmax(-1) != y).tolist())
        return list(zip(totals.tolist(), (misses == 0).tolist()))

    def generate(self, prompt: Prompt = "", **settings: Any) -> str:
        """The text that follows. `settings` are those of sampling, such as temperature or seed."""
        return "".join(text for (text,) in self.stream(prompt, **settings | {"num_samples": 1}))

    def stream(self, prompt: Prompt = "", **settings: Any) -> Iterator[list[str]]:
        """At each step, what is added to each of `num_samples` texts."""
        cfg = replace(self.cfg, **checked(settings, DRAWING))
        ids, decode = self.newest(self.encode(prompt), cfg.block_size), self.tokenizer.decode
        used = {i for i, text in enumerate(self.tokenizer.vocabulary.tokens) if text} | self.stops
        unused = torch.tensor([i for i in range(self.gpt.vocab_size) if i not in used]).long()
        # A character may span tokens, and a token's spelling may depend on the one before it.
        said, held = [ids] * cfg.num_samples, [[] for _ in range(cfg.num_samples)]  # type: ignore
        live = set(range(cfg.num_samples))
        for step, tokens in enumerate(generate(self.gpt, ids, cfg, unused, self.progress), 1):
            texts = [""] * cfg.num_samples
            for i in sorted(live):
                if tokens[i] in self.stops:
                    live.remove(i)
                else:
                    held[i].append(tokens[i])
                    self.generated += 1
                text = decode(said[i] + held[i])[len(decode(said[i])) :]
                if not text.endswith("\ufffd") or i not in live or step == cfg.max_new_tokens:
                    texts[i], said[i], held[i] = text, held[i], []
            yield texts
            if not live:
                return

    def newest(self, prompt: list[int], most: int) -> list[int]:
        if len(prompt) > most:
            say(f"the model reads the last {most} of {len(prompt)} prompt tokens")
        return prompt[-most:]

    def layout(self, prompt: Prompt, completion: Text) -> Layout:
        ids, answer = self.encode(prompt), self.continuation(completion)
        if (size := len(ids) + len(answer)) > self.cfg.block_size:
            raise UserError(f"a text of {size} tokens exceeds block_size={self.cfg.block_size}")
        prefix, _ = Objective.of(self.cfg).decoding_prefix(size, len(answer))
        layout = Layout.of(torch.tensor([size]), torch.tensor([prefix]), size)
        return layout.holding(torch.tensor([ids + answer])).at(self.progress)

    def states(self, layout: Layout, attends: Sequence[Attend] = ()) -> Tensor:
        device, layout = self.machine.device, layout.at(self.progress)
        if not attends:
            plans = {mask: kernels.plan_tiled(mask, layout, device) for mask in set(self.masks)}
            attends = [plans[mask] for mask in self.masks]
        with self.machine.autocast():
            return self.gpt.states(layout.token.to(device), layout.position.to(device), attends)
