"""Data that is tokens already, here or on the hub: which files, for which side, and whose ids."""

import os
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

from config import Config
from data import cache, folders, hub, manifest, readers, sources
from data.folders import MANIFEST, OUR_NAMES
from data.shards import PAIRS, Corpus, open_shard
from data.tokenizer import Tokenizer
from data.vocabulary import KNOWN_EOT
from system.errors import UserError

SIDE = re.compile(r".*(?<![a-z])(train|val)(?:id|idation)?(?![a-z]).*\.(?:bin|npy)$")  # the last
Sides = tuple[list[Path], list[Path]]  # the shards to train on, and to validate on


def token_files(source: str) -> list[Path]:
    """Those that a pattern matches if it matches nothing else, or a folder's shards."""
    paths = folders.matches(source)
    if len(paths) == 1 and (folder := Path(paths[0])).is_dir():
        names = manifest.read(folder).get("files") or sorted(os.listdir(folder))
        found = [folder / name for name in names if folders.kind(name) == "tokens"]
        return found if any(by_side(found)) else []
    return list(map(Path, paths)) if all(folders.kind(path) == "tokens" for path in paths) else []


def by_side(paths: list[Path]) -> Sides:
    train, val = (
        [p for p in paths if SIDE.findall(p.name.lower()) == [s]] for s in ("train", "val")
    )
    return train, val


def local_shards(cfg: Config) -> Sides | None:
    """None for token files that are yet to be split, as for text."""
    path = sources.local(cfg.data)
    if not path or not (files := token_files(cfg.data)):
        return None
    if cfg.val_fraction in (0, 1) and not path.is_dir():
        return (files, []) if cfg.val_fraction == 0 else ([], files)
    train, val = by_side(files)
    if not (path.is_dir() or val or manifest.of_shard(files[0])):
        return None
    if others := [file.name for file in sorted({*files} - {*train, *val})]:
        cache.say_once(f"{cfg.data}: files skipped, as neither train nor val: {others!s:.200}")
    return train, val


def hub_shards(source: str) -> list[str]:
    """The files of a hub data set of token shards; empty for any other source."""
    names = hub.pinned(source).files if sources.on_hub(source) else []
    has_tables = any(folders.kind(name) == "arrow" for name in names)
    return names if any(by_side(list(map(Path, names)))) and not has_tables else []


def download(cfg: Config, tokenizer: Tokenizer) -> Sides:
    """Fetches the validation shards and the first training shards that cover max_tokens."""
    names = hub_shards(cfg.data)
    train, val = by_side(list(map(Path, names)))
    train = train if cfg.val_fraction < 1 and not cfg.eval_only else []
    val = val if cfg.val_fraction else []
    if not (val if cfg.val_fraction else train):
        side = "val" if cfg.val_fraction else "train"
        raise UserError(f"{cfg.data} has no *{side}*.bin shard; change --data or --val_data")
    beside = [x for x in names if x in (MANIFEST, "meta.pkl") or OUR_NAMES.fullmatch(x)]
    for name in [x for x in beside if not x.endswith(".bin")] + (val or train[:1]):
        folder = hub.download(cfg.data, str(name)).parent
    require_tokenizer(folder, tokenizer)
    paths, tokens = [], 0
    for shard in train:
        paths.append(hub.download(cfg.data, shard.name))
        tokens += open_shard(paths[-1]).length
        if 0 < cfg.max_tokens <= tokens:
            break
    return paths, [folder / shard for shard in val]


def require_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    if (folder / "meta.pkl").exists():
        raise UserError(
            f"{folder} is in nanoGPT's character vocabulary (meta.pkl), which is not read; "
            "give its text instead: --data=input.txt --tokenizer=bytes"
        )
    ours = manifest.read(folder)
    if ours and ours.get("tokenizer_identity", ours["tokenizer"]) != tokenizer.identity:
        raise UserError(
            f"{folder} was prepared with tokenizer={ours['tokenizer']}, which differs from "
            f"{tokenizer.name}; use --tokenizer={ours['tokenizer']} or prepare it again"
        )


def open_corpus(shards: list[Path], tokenizer: Tokenizer) -> Corpus:
    separator, pairs = tokenizer.eot, None
    if shards and (ours := manifest.of_shard(shards[0])):
        name = PAIRS.format(shards[0].name.partition("_")[0])
        separator, pairs = ours["eot"], shards[0].with_name(name) if name in ours["files"] else None
    elif shards and open_shard(shards[0]).read(0, 1).tolist() == [tokenizer.lead]:
        separator = tokenizer.lead  # as llm.c writes Llama 3's
    corpus = Corpus(shards, separator, max(tokenizer.vocab_size, separator + 1), pairs)
    corpus.lead, corpus.end = tokenizer.lead, tokenizer.eot
    return corpus


def tokenizer_of(cfg: Config) -> str | None:
    """The tokenizer that ready-made ids imply; None for text."""
    with suppress(UserError, OSError):  # `load` reports it, unless it finds the text in the cache
        if names := hub_shards(cfg.data):
            ours = MANIFEST in names and manifest.read(hub.download(cfg.data, MANIFEST).parent)
            return ours["tokenizer"] if ours else "gpt2"
        if not sources.local(cfg.data):
            return None
        tokens = token_files(cfg.data)
        first = (sum(by_side(tokens), []) or tokens or sources.files(cfg, Counter()) or [""])[0]
        if ours := manifest.of_shard(Path(first)):
            return ours["tokenizer"]
        if folders.kind(str(first)) == "tokens" and open_shard(Path(first)).dtype.itemsize == 2:
            return None if Path(first).with_name("meta.pkl").exists() else "gpt2"
        is_streamed = folders.ending(str(first)) != "json"  # which would be parsed whole
        if folders.kind(str(first)) in ("tokens", *folders.TABLES) and is_streamed:
            rows = islice(readers.read_file(str(first), cfg, Counter()), 64)
            ids = [row.ids.max(initial=0) for row in rows if row.ids is not None]
            return "gpt2" if max(ids, default=0) == KNOWN_EOT["gpt2"] else None
    return None
