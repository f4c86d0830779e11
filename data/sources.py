"""What `--data` names, as a stream of documents: files, data sets and built-in corpora."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from config import Config
from data import cache, folders, hub, readers, stdlib, tasks
from data.chunks import Chunk, pair
from system.errors import UserError
from system.source import digests

TASK = "task:"
FOR_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])")


def built_in(source: str) -> bool:
    return source == "stdlib" or source.startswith((stdlib.PACKAGE, TASK))


def on_hub(source: str) -> bool:
    return not built_in(source) and local(source) is None


def local(source: str) -> Path | None:
    """The file, folder or pattern that `source` names; None for built-in corpora and hub ids."""
    if built_in(source):
        return None
    if any(os.path.isfile(path) or os.path.isdir(path) for path in folders.matches(source)):
        return Path(os.path.expanduser(source))
    if hub.is_id(source) and not folders.kind(source):
        return None
    raise UserError(f"no file or folder {source!r}; a hub data set is named owner/name")


def is_data_set(folder: Path, cfg: Config) -> bool:
    if cfg.subset or cfg.val_split or cfg.split != "train":
        return folder.is_dir()
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^(configs|dataset_info):", card.read_bytes()))


def files(cfg: Config, skipped: Counter[str]) -> list[str]:
    if (path := local(cfg.data)) is None:
        return hub.data_files(cfg.data, cfg.subset, cfg.split)
    if cfg.val_split and (path / "state.json").is_file():
        raise UserError(f"{path} holds a single split; leave val_split out")
    if (saved := folders.saved_to_disk(path, cfg.split)) is not None:
        return saved
    if is_data_set(path, cfg):
        return hub.data_files(str(path.resolve()), cfg.subset, cfg.split)
    return folders.files(cfg.data, skipped)


def identity(cfg: Config) -> object:
    """Differs once the source's text may have changed. Says what a folder holds and is not read."""
    if cfg.data.startswith(TASK):
        return cfg.data, digests("data/tasks.py", skipping=("system/", "config.py"))
    if cfg.data.startswith(stdlib.PACKAGE):
        return sys.version, cache.stamps(stdlib.modules(cfg.data))
    if not local(cfg.data):
        return (sys.version, str(stdlib.ROOT)) if cfg.data == "stdlib" else cfg.data
    skipped: Counter[str] = Counter()
    found = files(cfg, skipped)
    for what, count in skipped.items():
        cache.say_once(f"{cfg.data}: {what}: {count:,}")
    shared = len(os.path.commonpath(found)) if len(found) > 1 else sys.maxsize
    pooled = (file for file in found if FOR_VALIDATION.search(file[shared:].lower()))
    if 0 < cfg.val_fraction < 1 and (file := next(pooled, None)):
        cache.say_once(
            f"{file} is pooled with the rest of {cfg.data}, and split by val_fraction; to "
            "hold it out, name it with --val_data and the training text alone with --data"
        )
    return cache.stamps(file for file in found if "://" not in file)


def read(cfg: Config, notes: Counter[str]) -> Iterator[Iterator[Chunk]]:
    """The documents of cfg.data, as a stream for each file, which is opened on first use.

    What is skipped or changed in them is counted in `notes`.
    """
    streams: Iterable[Iterator[Chunk]]
    if cfg.data.startswith(TASK):
        examples = tasks.examples(cfg.data.removeprefix(TASK), cfg, held_out=cfg.val_fraction == 1)
        streams = [(pair(prompt, answer) for prompt, answer in examples)]
    elif built_in(cfg.data):
        functions = stdlib.functions(cfg.data, notes)
        streams = [(Chunk(text, group=module) for text, module in functions)]
    else:
        streams = (readers.read_file(file, cfg, notes) for file in files(cfg, Counter()))
    return (without_blanks(chunks, notes) for chunks in streams)


def without_blanks(chunks: Iterator[Chunk], notes: Counter[str]) -> Iterator[Chunk]:
    inside = False
    for text, more, group, _, prompt, continues, ids in chunks:
        if inside or more or prompt or ids is not None or (text and not text.isspace()):
            yield Chunk(text, more, group, dict(notes), prompt, inside or continues, ids)
        else:
            notes["records skipped for having no text"] += 1
        inside = more
