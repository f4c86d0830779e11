"""Finds the validation text that the weights are trained on, by this run or by its ancestors.

Each corpus is read once, into hashes of its documents and of some of its passages. They are cached
under the corpus's fingerprint, so they outlast a move or the loss of the data.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from config import Config
from data import cache, prepare, sources
from data.prepare import Data
from data.shards import Corpus
from data.tokenizer import Tokenizer
from system import source
from system.errors import UserError

PASSAGE, ONE_IN = 128, 32  # its tokens; the hash picks those to keep, wherever a text was cut
CHANCE_BITS = 64  # a document with less information than this may recur by chance
BOILERPLATE = 5  # a passage that is this often in the validation text is no sign of a leak
BLOCK, REACH = 1 << 18, 1 << 15  # tokens hashed at once, and how far past them a document may end
BASE, CODE = 0x9E3779B97F4A7C15, source.digest("data/overlap.py")


def trained_spans(data: Data, cfg: Config) -> np.ndarray:
    """(n, 2) starts and ends in data.val."""
    fingerprints = [] if cfg.eval_only else [remember(data.train)]
    if cfg.init_from:
        from store.start import ancestors  # it imports the model, which a report does without

        for start in ancestors(cfg):
            fingerprints += ancestor(start, data.train, data.tokenizer)
    found = [shared(data.val, fingerprint) for fingerprint in fingerprints]
    return np.concatenate([np.zeros((0, 2), np.int64), *found])


def ancestor(start: dict[str, Any], own: Corpus, tokenizer: Tokenizer) -> list[str]:
    """The fingerprint of what this run trained on, if its hashes are cached or can be made."""
    wanted = start["record"]["experiment"].get("data_content")  # format 1 has none
    if cache.is_whole(cache.entry("hashes", wanted, CODE)):
        return [wanted]
    if wanted == own.fingerprint:
        return [remember(own)]
    theirs = Config.restored(start.get("data", {}))
    with suppress(UserError):
        if not sources.on_hub(theirs.data):  # that could take hours
            corpus = prepare.load(theirs, tokenizer).train
            if wanted in (None, corpus.fingerprint):
                return [remember(corpus)]
    cache.say_once(
        f"the weights were trained on {theirs.data}, which is not here as it was then: "
        "validation text that came from it cannot be found and left out"
    )
    return []


def remember(corpus: Corpus) -> str:
    def write(file: BinaryIO) -> None:
        for hashes, _ in hashed(corpus):
            file.write(hashes.tobytes())

    cache.built(cache.entry("hashes", corpus.fingerprint, CODE), write)
    return corpus.fingerprint


def hashed(corpus: Corpus, with_passages: bool = True) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Polynomial hashes modulo 2**64, a block at a time, and the (n, 2) spans that they are of."""
    powers, inverses = (
        np.full(BLOCK + REACH + 1, base, np.uint64).cumprod()
        for base in (BASE, pow(BASE, -1, 2**64))
    )
    bounds, end = corpus.bounds, int(corpus.bounds[-1])
    for at in range(0, end, BLOCK):
        tokens = corpus.read(at, min(at + BLOCK + REACH, end)).astype(np.uint64) + 1
        sums = np.append(np.uint64(0), np.cumsum(tokens * powers[1 : len(tokens) + 1]))
        passages = (sums[PASSAGE:] - sums[:-PASSAGE])[: BLOCK if with_passages else 0]
        picked = np.flatnonzero(passages * inverses[: len(passages)] < 2**64 // ONE_IN)
        first, last = np.searchsorted(bounds[:-1], [at, at + BLOCK])
        starts = np.concatenate([picked, bounds[first:last] - at])
        ends = np.concatenate([picked + PASSAGE, bounds[first + 1 : last + 1] - at])
        if corpus.pairs is not None:  # each prompt too
            leads = bounds[first:last] - at
            starts, ends = (
                np.append(starts, leads),
                np.append(ends, leads + corpus.pairs[first:last, 1]),
            )
        starts, ends = starts[ends <= len(tokens)], ends[ends <= len(tokens)]
        yield (sums[ends] - sums[starts]) * inverses[starts], at + np.column_stack([starts, ends])


def evidence(val: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """The hashes and spans that neither chance nor boilerplate would put in other text."""
    hashes, spans = map(np.concatenate, zip(*hashed(val, with_passages=val.pairs is None)))
    _, which, copies = np.unique(hashes, return_inverse=True, return_counts=True)
    common = copies[which] >= BOILERPLATE
    if val.pairs is not None:  # a short prompt counts, and a passage that prompts share does not
        shared_by_most = common & (2 * copies[which] >= len(val.pairs))  # such as an empty prompt
        return hashes[~shared_by_most], spans[~shared_by_most]
    _, counts = np.unique(val.read(0, min(BLOCK, val.bounds[-1])), return_counts=True)
    shares = counts / counts.sum()
    bits_per_token, lengths = -(shares * np.log2(shares)).sum(), spans[:, 1] - spans[:, 0]
    telling = (lengths * bits_per_token >= CHANCE_BITS) & ~(common & (lengths == PASSAGE))
    return hashes[telling], spans[telling]


def shared(val: Corpus, fingerprint: str) -> np.ndarray:
    """The (n, 2) spans of `val` that are in the remembered corpus with this fingerprint."""

    def write(file: BinaryIO) -> None:
        hashes, spans = evidence(val)
        distinct, which = np.unique(hashes, return_inverse=True)
        found = np.zeros(len(distinct), bool)
        with cache.entry("hashes", fingerprint, CODE).open("rb") as theirs:
            while len(block := np.sort(np.fromfile(theirs, np.uint64, 1 << 20))):
                found |= block.take(np.searchsorted(block, distinct), mode="clip") == distinct
        starts, ends = spans[found[which]].T
        # Most passages are not hashed, so a match stands for its surroundings in the document too.
        starts = np.maximum(
            starts - PASSAGE, val.bounds[val.bounds.searchsorted(starts, "right") - 1]
        )
        ends = np.minimum(ends + PASSAGE, val.bounds[val.bounds.searchsorted(ends)])
        file.write(np.column_stack([starts, ends]).tobytes())

    path = cache.built(cache.entry("overlap", val.fingerprint, fingerprint, CODE), write)
    return np.fromfile(path, np.int64).reshape(-1, 2)
