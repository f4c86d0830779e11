"""Turn a file, folder or hub data set into token shards, to train on with --data=DIR.

Training does this by itself, into a cache. Run it to choose the folder, or to prepare in advance.
"""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

import numpy as np

from config import Config, keys
from data import cache, folders, hub, manifest, readers, sources
from data.folders import MANIFEST
from data.manifest import LENGTHS, OUR_NAMES
from data.shards import PAIRS, Corpus, open_shard
from data.tokenizer import Tokenizer
from data.vocabulary import KNOWN_EOT
from system import cli
from system.errors import UserError, one_line_errors
from system.source import digests

SIDE = re.compile(r".*(?<![a-z])(train|val)(?:id|idation)?(?![a-z]).*\.(?:bin|npy)$")  # the last
Sides = tuple[list[Path], list[Path]]  # the shards to train on, and to validate on


@dataclass(frozen=True)
class Data:
    train: Corpus
    val: Corpus
    byte_lengths: np.ndarray | None  # bytes of text per token id; None for foreign shards
    tokenizer: Tokenizer


def load(cfg: Config, tokenizer: Tokenizer) -> Data:
    """Opens the data, preparing it first if need be. Any number of processes may call at once."""
    found = [ready(part, tokenizer) for part in parts(cfg)]
    train, val = open_corpus(found[0][0], tokenizer), open_corpus(found[-1][1], tokenizer)
    if len(val.bounds) < 2:
        raise UserError(
            f"{cfg.val_data or cfg.data} has no validation tokens; give a folder that has a "
            "*val*.bin or *val*.npy shard, or name one with --val_data"
        )
    if len(train.bounds) < 2 and not cfg.eval_only:
        raise UserError(f"{cfg.data} has no training tokens (*train*.bin), so it needs --eval_only")
    shard = val.shards[0].path
    lengths = np.load(shard.with_name(LENGTHS)) if manifest.of_shard(shard) else None
    return Data(train, val, lengths, tokenizer)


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
        if folders.ending(str(first)) != "json":  # which would be parsed whole
            rows = islice(readers.read_file(str(first), cfg, Counter()), 64)
            ids = [row.ids.max(initial=0) for row in rows if row.ids is not None]
            return "gpt2" if max(ids, default=0) == KNOWN_EOT["gpt2"] else None
    return None


def parts(cfg: Config) -> list[Config]:
    """The settings for each source to be read: one that is split, or one for each side."""
    if cfg.val_data or cfg.val_split or cfg.data.startswith(sources.TASK):
        train = replace(cfg, val_data="", val_fraction=0)
        val = replace(train, data=cfg.val_data or cfg.data, val_fraction=1)
        path = sources.local(val.data)
        if cfg.val_split and (sources.built_in(val.data) or (path and not path.is_dir())):
            raise UserError(f"val_split={cfg.val_split} needs a data set, which {val.data} is not")
        if cfg.val_split:
            val = replace(val, split=cfg.val_split)
        elif path:
            val = replace(val, subset="", split="train")  # those two describe cfg.data
        if cfg.eval_only:
            return [val]
        sources.local(cfg.data)  # a missing file is reported before any work starts
        return [replace(train, val_split="") if cfg.val_data else train, val]
    if cfg.val_fraction == 0:
        raise UserError("val_fraction=0 leaves nothing to validate on; raise it or give --val_data")
    if cfg.val_fraction == 1 and not cfg.eval_only:
        raise UserError("val_fraction=1 leaves nothing to train on; lower it or add --eval_only")
    return [cfg]


def ready(cfg: Config, tokenizer: Tokenizer) -> Sides:
    """The shards of cfg.data, be they in a cache."""
    if sides := local_shards(cfg):
        for folder in {shard.parent for side in sides for shard in side}:
            require_tokenizer(folder, tokenizer)
            if (folder / MANIFEST).exists():
                manifest.verify(folder)
                say_notes(cfg.data, folder)
        if cfg.max_tokens:
            cache.say_once(f"{cfg.data}: max_tokens does not apply to local shards; all are used")
        return sides
    folder = cache_entry(cfg, tokenizer)
    if not manifest.is_whole(folder):
        if hub_shards(cfg.data):
            return download(cfg, tokenizer)
        with cache.locked(folder):
            if not manifest.is_whole(folder):
                for file in folder.glob("[!.]*"):  # what is left of a damaged entry
                    file.unlink()
                manifest.write([cfg], tokenizer, folder, key=folder.name)
    say_notes(cfg.data, folder)
    return by_side(token_files(str(folder)))


def say_notes(source: str, folder: Path) -> None:
    for note in manifest.read(folder).get("notes", []):
        cache.say_once(f"{source}: {note}")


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


def cache_entry(cfg: Config, tokenizer: Tokenizer) -> Path:
    settings = cfg.group("data") | {"data": sources.identity(cfg), "tokenizer": tokenizer.identity}
    # The tokenizers and readers. An edit to the tasks shows in a task's identity, and in no other.
    code = digests("data/prepare.py", skipping=("system/", "config.py", "data/tasks.py"))
    return cache.entry("corpus", settings, code)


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


def main() -> None:
    parser = cli.Parser(__doc__, [*keys("data"), "out_dir", "eval_only"])
    parser.usage = "%(prog)s SOURCE --out_dir=DIR --tokenizer=NAME [CONFIG.yaml] [--key=value ...]"
    given, rest = parser.read()
    if rest:
        given["data"] = rest[0]
    if len(rest) > 1 or "data" not in given or not given.get("out_dir"):
        raise UserError("give one source, a pattern in quotes, and a folder: SOURCE --out_dir=DIR")
    cfg, folder = Config(**given), Path(given["out_dir"])
    configs = parts(cfg)
    for part in configs:
        again = Path(part.data).resolve() == folder.resolve() and (folder / MANIFEST).exists()
        if not again and (local_shards(part) or hub_shards(part.data)):
            raise UserError(f"{part.data} holds tokens already; train with --data={part.data}")
    tokenizer = Tokenizer(given.get("tokenizer") or tokenizer_of(cfg) or cfg.tokenizer)
    with cache.locked(cache.entry("folder", str(folder.resolve()))):
        key = [cache_entry(part, tokenizer).name for part in configs]
        manifest.write(configs, tokenizer, folder, key)
    say_notes(cfg.data, folder)


if __name__ == "__main__":
    with one_line_errors():
        main()
