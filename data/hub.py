"""The files of a data set or a model on the Hugging Face hub."""

import re
from pathlib import Path
from typing import NamedTuple

from data import cache
from system.errors import UserError
from system.files import write_text

SHORT_NAMES = {f"gpt2{x}": f"openai-community/gpt2{x}" for x in ("", "-medium", "-large", "-xl")}
SHORT_NAMES["distilgpt2"] = "distilbert/distilgpt2"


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
    return Listing(*cache.value(cache.entry("hub", name), lambda: latest(name)))


def data_files(name: str, subset: str, split: str) -> list[str]:
    """The paths or addresses that `datasets` would read for a hub data set or a data set folder."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else local files cost a web request too
    try:
        by_split = datasets.load_dataset_builder(name, subset or None).config.data_files
    except Exception as error:  # the hub, fsspec and datasets each raise their own kinds
        raise UserError(
            f"{name} could not be read as a data set; check its name, --subset and the network: "
            f"{error}"
        ) from error
    if split not in by_split:
        raise UserError(f"{name} has no split {split!r}; give --split one of {list(by_split)}")
    return list(by_split[split])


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


def model_folder(name: str, failure: str, weights: bool = False) -> Path:
    """The folder of this name, or else a copy of the hub's, which is fetched only once."""
    if Path(name).is_dir() and (name not in SHORT_NAMES or Path(name, "config.json").exists()):
        return Path(name)
    if name not in SHORT_NAMES and not is_id(name):
        raise UserError(
            f"{failure}: there is no such folder; a hub id is owner/name, with no local owner"
        )
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", "*.jinja", "tokenizer.model"]
    patterns += ["model*.safetensors"] if weights else []
    note = cache.entry("model", name, weights)
    with cache.locked(note):
        if not is_fetched(name, weights):
            try:
                where = SHORT_NAMES.get(name, name)
                folder = snapshot_download(where, allow_patterns=patterns, ignore_patterns="*/*")
            except Exception as error:
                raise UserError(f"{failure}, and the hub did not give it: {error}") from error
            write_text(note, str(folder))
    return Path(note.read_text())


def is_fetched(name: str, weights: bool = False) -> bool:
    note = cache.entry("model", name, weights)  # names the folder of a finished download
    return note.exists() and any(
        Path(note.read_text(errors="replace")).glob("*.safetensors" if weights else "*.json")
    )


def is_id(name: str) -> bool:
    """`out/run` is a mistyped path if there is a folder `out`, and is then not sent to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()
