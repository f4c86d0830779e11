"""Turn a file, folder or hub data set into token shards, to train on with --data=DIR.

Training does this by itself, into a cache. Run it to choose the folder, or to prepare in advance.
"""

from dataclasses import dataclass, replace
from pathlib import Path

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

import numpy as np

from config import Config, keys
from data import cache, manifest, sources
from data.folders import LENGTHS, MANIFEST
from data.shards import Corpus
from data.tokenized import (
    Sides,
    by_side,
    download,
    hub_shards,
    local_shards,
    open_corpus,
    require_tokenizer,
    token_files,
    tokenizer_of,
)
from data.tokenizer import Tokenizer
from system import cli
from system.errors import UserError, one_line_errors
from system.source import digests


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


def cache_entry(cfg: Config, tokenizer: Tokenizer) -> Path:
    settings = cfg.group("data") | {"data": sources.identity(cfg), "tokenizer": tokenizer.identity}
    # The tokenizers and readers. An edit to the tasks shows in a task's identity, and in no other.
    code = digests("data/prepare.py", skipping=("system/", "config.py", "data/tasks.py"))
    return cache.entry("corpus", settings, code)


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
