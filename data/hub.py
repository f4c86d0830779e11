"""The files of a data set on the Hugging Face hub."""

import json
from pathlib import Path
from typing import NamedTuple

from data import cache
from system.errors import UserError
from system.files import write_text


class Listing(NamedTuple):
    revision: str
    files: list[str]  # at the top level, in name order


def latest(name: str) -> Listing:
    from huggingface_hub import HfApi

    try:
        info = HfApi().dataset_info(name, timeout=10)
    except Exception as error:  # the hub and its HTTP client each raise their own kinds
        raise UserError(
            f"{name} is not a file or folder, and the hub did not list it as a data set; check "
            f"its name and the network: {error}"
        ) from error
    files = sorted(file.rfilename for file in info.siblings or [])
    return Listing(str(info.sha), [file for file in files if "/" not in file])


def pinned(name: str) -> Listing:
    """The data set as it was first seen, so that all ranks agree and later runs need no network."""
    path = cache.entry("hub", name)
    if not path.exists():
        listing = latest(name)
        with cache.locked(path):
            if not path.exists():
                write_text(path, json.dumps(listing))
    return Listing(*json.loads(path.read_bytes()))


def download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = pinned(name).revision
    cached = try_to_load_from_cache(name, file, repo_type="dataset", revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    with cache.locked(cache.entry("hub", name)):
        try:
            return Path(hf_hub_download(name, file, repo_type="dataset", revision=revision))
        except Exception as error:
            raise UserError(
                f"{file} of {name} could not be downloaded; check the network and the disk, and "
                f"run again to go on from this file: {error}"
            ) from error
