"""Documents to token ids, on all cores."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from config import Config
from data import readers, shards
from data.chunks import Chunk
from data.tokenizer import Tokenizer

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
Encoded = tuple[Chunk, np.ndarray, int, int]  # with its ids, and a row of Corpus.pairs


def documents(chunks: Iterator[Chunk], cfg: Config, tokenizer: Tokenizer) -> Iterator[Chunk]:
    """Ids that come ready are cut at their end-of-text. A row that may be a chat stays whole."""
    inside = False
    for chunk in chunks:
        if (ids := chunk.ids) is None:
            yield chunk
            continue
        shards.require_known(ids, tokenizer.vocab_size, cfg.data)
        marks = np.flatnonzero((ids == tokenizer.eot) | (ids == tokenizer.lead))
        if tokenizer.has_template and not (inside or chunk.more):
            marks = marks[(marks == 0) | (marks >= len(ids) - 2)]
        for a, b in pairwise([-1, *marks.tolist(), len(ids)]):
            if b > a + 1 or inside:
                inside = chunk.more and b == len(ids)
                yield chunk._replace(ids=ids[a + 1 : b], more=inside)


def encoded(
    chunks: Iterator[Chunk], cfg: Config, tokenizer: Tokenizer, width: int
) -> Iterator[Encoded]:
    """In order, with a bounded number of batches in flight. tiktoken releases the GIL."""

    def spelled(chunk: Chunk) -> Chunk:
        """A chat's answer, with whatever its template puts around it."""
        if chunk.prompt is None or isinstance(chunk.prompt, str):
            return chunk
        prompt = tokenizer.chat(chunk.prompt)
        whole = tokenizer.chat([*chunk.prompt, {"role": "assistant", "content": chunk.text}], True)
        answer = whole.removeprefix(prompt) if whole.startswith(prompt) else chunk.text
        return chunk._replace(text=answer)

    def encode(batch: list[Chunk]) -> list[Encoded]:
        done, dtype = [], np.dtype(f"<u{width}")
        texts, continues = [c.text for c in batch], [c.continues for c in batch]
        for chunk, ids in zip(batch, tokenizer.encode_all(texts, continues)):
            begin, split, ids = 0, 0, ids if chunk.ids is None else chunk.ids
            if chunk.prompt is not None:  # by itself, as in sampling: no token spans the split
                prompt, begin = tokenizer.prompt(chunk.prompt)
                ids, split = np.concatenate([prompt, ids]), 1 + len(prompt)
            done.append((chunk, ids.astype(dtype), begin, split))
        return done

    pending: deque[Future] = deque()
    with ThreadPoolExecutor(CORES) as pool:
        batch, size = [], 0
        for chunk in map(spelled, documents(chunks, cfg, tokenizer)):
            batch.append(chunk)
            size += len(chunk.text) + len(str(chunk.prompt or "")) + 100  # a short one costs more
            size += 0 if chunk.ids is None else len(chunk.ids)
            if size >= readers.CHUNK_CHARS:
                pending.append(pool.submit(encode, batch))
                batch, size = [], 0
                if len(pending) > 2 * CORES:
                    yield from pending.popleft().result()
        pending.append(pool.submit(encode, batch))
        for future in pending:
            yield from future.result()
