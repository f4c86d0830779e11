"""A prepared folder: its shards, and nanomask.json, which says what they are and are made from."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from config import Config
from data import cache, deal, folders, hub, sources
from data.folders import LENGTHS, MANIFEST, OUR_NAMES
from data.shards import PAIRS
from data.tokenizer import Tokenizer
from system.errors import UserError
from system.files import sync, write_text

FORMAT, PLAIN_FORMAT = 2, 1  # a reader of the second would take pairs for plain text


def read(folder: Path, unfinished: bool = False) -> dict[str, Any]:
    """Empty if the folder is not one of ours."""
    if not (file := folder / MANIFEST).is_file():
        return {}
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise UserError(f"{file} has format {manifest['format']}; upgrade nanomask")
        if not (manifest["finished"] or unfinished):
            raise UserError(f"preparing {folder} was interrupted; prepare it again")
        return manifest | {key: manifest[key] for key in ("files", "eot", "tokenizer", "sources")}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged or not ours; prepare into a new folder") from error


def of_shard(path: Path) -> dict[str, Any]:
    manifest = read(path.parent)
    return manifest if path.name in manifest.get("files", ()) else {}


def is_whole(folder: Path) -> bool:
    try:
        verify(folder)
    except (UserError, KeyError):
        return False
    return True


def verify(folder: Path) -> None:
    """The files are as they were written, and so is any text here that they were made from."""
    manifest = read(folder)
    paths = [folder / name for name in manifest["files"]]
    if lost := [path for path in paths if not path.is_file()]:
        raise UserError(f"{lost[0]} is missing; copy or prepare {folder} again")
    if "checksums" in manifest:
        for path, was, now in zip(paths, manifest["checksums"], cache.checksums(paths)):
            if was != now:
                raise UserError(f"{path} is damaged; copy or prepare {folder} again")
        changed = "texts" in manifest and own_texts(folder) not in ([], manifest["texts"])
    else:  # version 0.1 kept no checksums
        made = (folder / MANIFEST).stat().st_mtime
        is_source = any(Path(x).name in ("", folder.resolve().name) for x in manifest["sources"])
        changed = is_source and any(path.stat().st_mtime > made + 1 for path in texts_in(folder))
    if changed:
        raise UserError(
            f"the text in {folder} has changed since it was prepared there; prepare it again "
            "with the same settings"
        )


def texts_in(folder: Path) -> list[Path]:
    kinds = "text", "code", *folders.TABLES
    return [Path(path) for path in folders.walk(str(folder), set()) if folders.kind(path) in kinds]


def own_texts(folder: Path) -> list[int]:
    return cache.checksums(texts_in(folder))


def write(configs: Sequence[Config], tokenizer: Tokenizer, folder: Path, key: object) -> None:
    """Builds the shards aside, then moves them in. Replaces only what the old manifest lists.

    It goes on from an interrupted call with the same `key`, which stands for sources and settings.
    """
    old = read(folder, unfinished=True).get("files", [])
    for path in folder.glob("*"):
        if OUR_NAMES.fullmatch(path.name) and path.name not in old:
            raise UserError(f"{path} is in the way and is not nanomask's; choose another --out_dir")
    manifest: dict[str, Any] = {"tokenizer": tokenizer.name, "eot": tokenizer.separator}
    manifest |= {"vocab_size": tokenizer.vocab_size, "sources": [cfg.data for cfg in configs]}
    manifest |= {"tokenizer_identity": tokenizer.identity, "notes": []}
    if any(Path(cfg.data).resolve() == folder.resolve() for cfg in configs):
        manifest["texts"] = own_texts(folder)
    staging = folder / ".nanomask-partial"
    created = [path for path in (staging, *staging.parents) if not path.exists()]
    revisions = [hub.latest(cfg.data).revision for cfg in configs if sources.on_hub(cfg.data)]
    work = staging / cache.entry("work", key, revisions).name
    if not work.exists():
        shutil.rmtree(staging, ignore_errors=True)
    try:
        for number, cfg in enumerate(configs):
            manifest["notes"] += deal.write_shards(cfg, tokenizer, staging, work / str(number))
        np.save(staging / LENGTHS, np.array(list(map(len, tokenizer.vocabulary.tokens)), np.int32))
        sync(staging / LENGTHS)
        new = sorted(path.name for path in staging.iterdir() if path != work)
        manifest["format"] = FORMAT if any(staging.glob(PAIRS.format("*"))) else PLAIN_FORMAT
        write_text(
            folder / MANIFEST, json.dumps(manifest | {"finished": False, "files": old + new})
        )
        for name in filter(OUR_NAMES.fullmatch, old):
            (folder / name).unlink(missing_ok=True)
        for name in new:
            (staging / name).replace(folder / name)
        manifest["checksums"] = cache.checksums([folder / name for name in new])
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
