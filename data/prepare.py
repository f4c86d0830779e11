"""Turn a file, folder or hub data set into token shards, to train on with --data=DIR.

Training does this by itself, into a cache. Run it to choose the folder, or to prepare in advance.
"""

import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Config, keys
from data import cache, deal, hub, sources
from data.shards import PAIRS, Corpus, open_shard
from data.sources import MANIFEST
from data.tokenizer import Tokenizer
from system import cli
from system.errors import UserError, one_line_errors
from system.files import sync, write_text
from system.source import digests

FORMAT, PLAIN_FORMAT = 2, 1  # a reader of the second would take pairs for plain text
FEW_PAIRS, FEW_SHARE = 5, 0.01  # that may be too long for block_size
LENGTHS = "byte_lengths.npy"
OUR_NAMES = re.compile(rf"(train|val)_(\d{{6}}\.bin|pairs\.int32)|{re.escape(LENGTHS)}")
SIDE = re.compile(r".*(?<![a-z])(train|val)(?:id|idation)?(?![a-z]).*\.bin$")  # the last such word
FOR_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])")


@dataclass(frozen=True)
class Data:
    train: Corpus
    val: Corpus
    byte_lengths: np.ndarray | None  # bytes of text per token id; None for foreign shards
    tokenizer: Tokenizer


def load(cfg: Config, tokenizer: Tokenizer) -> Data:
    """Opens the data, preparing it first if need be. Any number of processes may call at once."""
    paths, shards = zip(*(ready(part, tokenizer) for part in parts(cfg)))
    val = shard_files(paths[-1], "val")
    if paths[-1].is_file() and (cfg.val_data or cfg.val_fraction == 1):
        val = [paths[-1]]
    manifest = read_manifest(paths[-1])
    data = Data(
        open_corpus(shards[0], tokenizer),
        open_corpus(val, tokenizer),
        np.load(folder_of(paths[-1]) / LENGTHS) if manifest else None,
        tokenizer,
    )
    if len(data.val.bounds) < 2:
        raise UserError(
            f"{paths[-1]} has no validation tokens; give a folder that has a *val*.bin shard, "
            "or name one with --val_data"
        )
    if len(data.train.bounds) < 2 and not cfg.eval_only:
        raise UserError(f"{paths[0]} has no training tokens (*train*.bin), so it needs --eval_only")
    return data


def open_corpus(shards: list[Path], tokenizer: Tokenizer) -> Corpus:
    separator, pairs = tokenizer.eot, None
    if shards and (manifest := read_manifest(shards[0])):
        name = PAIRS.format(shards[0].name.partition("_")[0])
        pairs = shards[0].with_name(name) if name in manifest["files"] else None
        separator = manifest["eot"]
    elif shards and open_shard(shards[0]).read(0, 1).tolist() == [tokenizer.lead]:
        separator = tokenizer.lead  # as llm.c writes Llama 3's
    corpus = Corpus(shards, separator, max(tokenizer.vocab_size, separator + 1), pairs)
    corpus.lead, corpus.end = tokenizer.lead, tokenizer.eot
    return corpus


def require_pairs_fit(data: Data, cfg: Config) -> None:
    """A pair is never cut, so one that is longer than a row is left out."""
    sides = {"validation": data.val} | ({} if cfg.eval_only else {"training": data.train})
    lengths = {
        s: np.diff(c.bounds) - c.pairs[:, 0] for s, c in sides.items() if c.pairs is not None
    }
    counts = {side: int((n > cfg.block_size).sum()) for side, n in lengths.items()}
    if not any(counts.values()):
        return
    parts = (f"{counts[side]:,} of {len(n):,} {side}" for side, n in lengths.items())
    what = f"{' and '.join(parts)} pairs are longer than block_size={cfg.block_size}"
    way_out = f"--block_size={max(n.max() for n in lengths.values())} fits all"
    few = max(FEW_PAIRS, FEW_SHARE * sum(map(len, lengths.values())))
    if sum(counts.values()) > few or any(counts[side] == len(n) for side, n in lengths.items()):
        raise UserError(f"{what}; {way_out}")
    cache.say_once(f"{what}, and are left out; {way_out}")


def tokenizer_of(data: str) -> str | None:
    """The tokenizer that the shards at this path imply; None if they are not shards."""
    path = Path(data)
    with suppress(UserError):  # `load` reports it, unless it finds the text in the cache
        if names := hub_shards(data):
            if MANIFEST not in names:
                return "gpt2"
            path = hub.download(data, MANIFEST).parent
    if sources.built_in(data) or not is_shards(path) or (folder_of(path) / "meta.pkl").exists():
        return None
    if manifest := read_manifest(path):
        return manifest["tokenizer"]
    files = [path] if path.is_file() else shard_files(path, "train") + shard_files(path, "val")
    return "gpt2" if open_shard(files[0]).dtype.itemsize == 2 else None


def parts(cfg: Config) -> list[Config]:
    """The settings for each source to be read: one that is split, or one for each side."""
    if cfg.val_data or cfg.val_split or cfg.data.startswith(sources.TASK):
        train = replace(cfg, val_data="", val_fraction=0)
        val = replace(train, data=cfg.val_data or cfg.data, val_fraction=1)
        path = sources.local(val.data)
        if cfg.val_split and (sources.built_in(val.data) or (path and path.is_file())):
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
    path = sources.local(cfg.data)
    if path and path.is_dir() and not is_shards(path) and not sources.is_data_set(path, cfg):
        for file in sources.files(path):
            if FOR_VALIDATION.search(file.relative_to(path).as_posix().lower()):
                cache.say_once(
                    f"{file} is pooled with the rest of {path}, and split by val_fraction; to "
                    "hold it out, name it with --val_data and the training text alone with --data"
                )
                break
    return [cfg]


def ready(cfg: Config, tokenizer: Tokenizer) -> tuple[Path, list[Path]]:
    """Where the shards of cfg.data are, be it in a cache, and which of them to train on."""
    path = sources.local(cfg.data)
    if path and is_shards(path):
        require_tokenizer(path, tokenizer)
        if cfg.max_tokens:
            cache.say(f"{path}: max_tokens does not apply to local shards; all of them are used")
        return path, [path] if path.is_file() else shard_files(path, "train")
    folder = cache_entry(cfg, tokenizer)
    if not read_manifest(folder, unfinished=True).get("finished"):
        if hub_shards(cfg.data):
            return download(cfg, tokenizer)
        with cache.locked(folder):
            if not read_manifest(folder, unfinished=True).get("finished"):
                prepare([cfg], tokenizer, folder, key=folder.name)
    return folder, shard_files(folder, "train")


def cache_entry(cfg: Config, tokenizer: Tokenizer) -> Path:
    settings = cfg.group("data") | {
        "data": sources.identity(cfg.data),
        "tokenizer": tokenizer.identity,
    }
    # The tokenizers and readers. An edit to the tasks shows in a task's identity, and in no other.
    code = digests("data/prepare.py", skipping=("system/", "config.py", "data/tasks.py"))
    return cache.entry("corpus", FORMAT, settings, code)


def require_tokenizer(path: Path, tokenizer: Tokenizer) -> None:
    if (folder_of(path) / "meta.pkl").exists():
        raise UserError(
            f"{path} is in nanoGPT's character vocabulary (meta.pkl), which is not read; "
            "give its text instead: --data=input.txt --tokenizer=bytes"
        )
    manifest = read_manifest(path)
    made_by = manifest.get("tokenizer")
    if manifest and manifest.get("tokenizer_identity", made_by) != tokenizer.identity:
        raise UserError(
            f"{path} was prepared with tokenizer={made_by}, which differs from {tokenizer.name}; "
            f"use --tokenizer={made_by} or prepare it again"
        )


def hub_shards(source: str) -> list[str]:
    """The files of a hub data set of token shards; empty for any other source."""
    names = hub.pinned(source).files if sources.on_hub(source) else []
    return names if on_side(names, "train") or on_side(names, "val") else []


def download(cfg: Config, tokenizer: Tokenizer) -> tuple[Path, list[Path]]:
    """Fetches the validation shards and the first training shards that cover max_tokens."""
    names = hub_shards(cfg.data)
    val = on_side(names, "val") if cfg.val_fraction else []
    train = on_side(names, "train") if cfg.val_fraction < 1 and not cfg.eval_only else []
    if not (val if cfg.val_fraction else train):
        side = "val" if cfg.val_fraction else "train"
        raise UserError(f"{cfg.data} has no *{side}*.bin shard; change --data or --val_data")
    beside = [name for name in names if name in (MANIFEST, LENGTHS, "meta.pkl")]
    beside += [name for name in names if name.endswith(PAIRS.format(""))]
    for name in beside + (val or train[:1]):
        folder = hub.download(cfg.data, name).parent
    require_tokenizer(folder, tokenizer)
    paths, tokens = [], 0
    for name in train:
        paths.append(hub.download(cfg.data, name))
        tokens += open_shard(paths[-1]).length
        if 0 < cfg.max_tokens <= tokens:
            break
    return folder, paths


def prepare(configs: Sequence[Config], tokenizer: Tokenizer, folder: Path, key: object) -> None:
    """Builds the shards aside, then moves them in. Replaces only what the old manifest lists.

    It goes on from an interrupted call with the same `key`, which stands for sources and settings.
    """
    old = read_manifest(folder, unfinished=True).get("files", [])
    for path in folder.glob("*"):
        if OUR_NAMES.fullmatch(path.name) and path.name not in old:
            raise UserError(f"{path} is in the way and is not nanomask's; choose another --out_dir")
    byte_lengths = np.array([len(text) for text in tokenizer.vocabulary.tokens], np.int32)
    staging = folder / ".nanomask-partial"
    created = [path for path in (staging, *staging.parents) if not path.exists()]
    revisions = [hub.latest(cfg.data).revision for cfg in configs if sources.on_hub(cfg.data)]
    work = staging / cache.entry("work", key, revisions).name
    if not work.exists():
        shutil.rmtree(staging, ignore_errors=True)
    try:
        for number, cfg in enumerate(configs):
            deal.write_shards(cfg, tokenizer, staging, work / str(number))
        np.save(staging / LENGTHS, byte_lengths)
        sync(staging / LENGTHS)
        new = sorted(path.name for path in staging.iterdir() if path != work)
        version = FORMAT if any(staging.glob(PAIRS.format("*"))) else PLAIN_FORMAT
        manifest = {"format": version, "tokenizer": tokenizer.name, "eot": tokenizer.separator}
        if tokenizer.identity != tokenizer.name:
            manifest["tokenizer_identity"] = tokenizer.identity
        manifest |= {"vocab_size": tokenizer.vocab_size, "sources": [cfg.data for cfg in configs]}
        write_text(
            folder / MANIFEST, json.dumps(manifest | {"finished": False, "files": old + new})
        )
        for name in filter(OUR_NAMES.fullmatch, old):
            (folder / name).unlink(missing_ok=True)
        for name in new:
            (staging / name).replace(folder / name)
        write_text(
            folder / MANIFEST, json.dumps(manifest | {"finished": True, "files": new}, indent=1)
        )
        shutil.rmtree(work)
    finally:
        if not any(work.glob(f"*/{deal.PROGRESS}")):
            shutil.rmtree(staging, ignore_errors=True)
        for path in created:
            with suppress(OSError):
                path.rmdir()  # succeeds only where a failure left it empty


def folder_of(path: Path) -> Path:
    return path.parent if path.is_file() else path


def is_shards(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".bin"
    return (path / MANIFEST).is_file() or any(
        SIDE.search(p.name.lower()) for p in path.glob("*.bin")
    )


def shard_files(folder: Path, side: str) -> list[Path]:
    if not folder.is_dir():
        return []
    names = read_manifest(folder).get("files") or sorted(os.listdir(folder))
    return [folder / name for name in on_side(names, side)]


def on_side(names: list[str], side: str) -> list[str]:
    return [name for name in names if SIDE.findall(name.lower()) == [side]]


def read_manifest(path: Path, unfinished: bool = False) -> dict[str, Any]:
    """What we wrote down about this folder or shard; empty if it is not one of ours."""
    file = folder_of(path) / MANIFEST
    if not file.is_file():
        return {}
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{file} has format {manifest['format']}, not {FORMAT}; upgrade nanomask"
            )
        if not (manifest["finished"] or unfinished):
            raise UserError(f"preparing {file.parent} was interrupted; prepare it again")
        return manifest if path.is_dir() or path.name in manifest["files"] else {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{file} is damaged or not nanomask's; prepare into a new folder"
        ) from error


def main() -> None:
    parser = cli.Parser(__doc__, [*keys("data"), "out_dir", "eval_only"])
    parser.usage = "%(prog)s SOURCE --out_dir=DIR --tokenizer=NAME [CONFIG.yaml] [--key=value ...]"
    given, rest = parser.read()
    if rest:
        given["data"] = rest[0]
    if len(rest) > 1 or "data" not in given or not given.get("out_dir"):
        raise UserError("give one source and a folder for its shards: SOURCE --out_dir=DIR")
    cfg = Config(**given)
    configs, folder = parts(cfg), Path(cfg.out_dir)
    for part in configs:
        path = sources.local(part.data)
        if (path and is_shards(path)) or hub_shards(part.data):
            raise UserError(f"{part.data} holds tokens already; train with --data={part.data}")
    tokenizer = Tokenizer(cfg.tokenizer)
    with cache.locked(cache.entry("folder", str(folder.resolve()))):
        prepare(configs, tokenizer, folder, [cache_entry(part, tokenizer).name for part in configs])


if __name__ == "__main__":
    with one_line_errors():
        main()
