"""Which files a path or a pattern stands for, and what kind of data each name promises."""

import glob
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from system.errors import UserError

MANIFEST = "nanomask.json"  # describes a prepared folder
ENDINGS = {
    "text": "txt text md rst",
    "json": "json jsonl ndjson jsonlines ldjson",
    "csv": "csv tsv",
    "arrow": "parquet arrow feather",
    "tokens": "bin npy",
    "code": "py pyi c h cc cpp hpp cu cuh rs go java kt scala cs swift js jsx ts tsx rb php lua pl "
    "r jl hs ml ex clj dart zig sh sql lean",
    "archive": "zip tar tgz 7z rar lz4 br npz pt pkl h5 hdf5 db sqlite avro orc mds tfrecord xlsx",
    "layout": "pdf doc docx odt rtf epub ipynb",
}
KINDS = {ending: kind for kind, endings in ENDINGS.items() for ending in endings.split()}
TABLES = "json", "csv", "arrow"
COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zstd)$")
PART = re.compile(r"([._-]\d+(-of-\d+)?|\.a[a-z])$")  # as in part.jsonl.00
ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|requirements)(\.md|\.rst|\.txt)?"
    r"|dataset_infos?\.json"
)
LOADS_DATA = re.compile(rb"BasedBuilder|load_dataset\(")
# A folder with a file named on the left has the files on the right from a program, and not as data.
WRITTEN = {
    ".lock": r"run\.json|metrics\.jsonl|config\.yaml|\w+\.safetensors|source\d*|wandb",
    "run.json config.yaml": r"run\.json|metrics\.jsonl|source\d*|wandb",
    "results.csv loss.png": r"(results|curves)\.csv",
    MANIFEST: r"nanomask\.json|byte_lengths\.npy|(train|val)_(\d{6}\.bin|pairs\.int32)",
    "config.json model.safetensors": ".*",
    "pyvenv.cfg": ".*",
}


def ending(name: str) -> str:
    bare = PART.sub("", COMPRESSED.sub("", os.path.basename(name).lower()))
    return os.path.splitext(bare)[1][1:]


def kind(name: str) -> str:
    return KINDS.get(ending(name), "")


def matches(source: str) -> list[str]:
    """The path itself if it exists, and else what it matches as a pattern."""
    source = os.path.expanduser(source)
    found = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    return sorted(found, key=lambda path: path.split("/"))


def walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Each file once, at any depth, hidden ones and programs' output aside."""
    real, entries = os.path.realpath(folder), sorted(os.scandir(folder), key=lambda e: e.name)
    names = {entry.name for entry in entries}
    outputs = [files for signs, files in WRITTEN.items() if names.issuperset(signs.split())]
    left_out = re.compile("|".join([r"\..*|__pycache__|node_modules", *outputs]))
    seen.add(real)
    for entry in entries:
        target = os.path.realpath(entry) if entry.is_symlink() else f"{real}/{entry.name}"
        if target in seen or left_out.fullmatch(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, seen)
        elif entry.is_file() or not os.path.exists(entry):  # no FIFO; a dead link is an error later
            seen.add(target)
            yield entry.path


def files(source: str, skipped: Counter[str]) -> list[str]:
    """A file that is named or matched is read whatever its ending. A folder gives its data."""
    paths = matches(source)
    if len(paths) == 1 and os.path.isdir(paths[0]):
        return data_among(list(walk(paths[0], set())), source, skipped)
    named = {os.path.realpath(path): path for path in paths if os.path.isfile(path)}
    if not named:  # such as corpus/*/
        found = (file for path in paths if os.path.isdir(path) for file in walk(path, set()))
        return data_among(list(found), source, skipped)
    if folders := sum(map(os.path.isdir, paths)) * ("**" not in source):
        skipped["folders skipped, which ** would enter"] += folders
    return list(named.values())


def data_among(paths: list[str], source: str, skipped: Counter[str]) -> list[str]:
    by_kind = defaultdict(list)
    for path in paths:
        is_about = ABOUT.fullmatch(os.path.basename(path).lower())
        by_kind["about" if is_about else kind(path)].append(path)

    def size(*kinds: str) -> int:
        return sum(os.path.getsize(p) for k in kinds for p in by_kind[k] if os.path.exists(p))

    data, code = ["text", *TABLES], by_kind["code"]
    is_script = len(code) <= 3 and any(LOADS_DATA.search(Path(p).read_bytes()) for p in code)
    if size("tokens") > size("code") and not size(*data):
        kinds = ["tokens"]
    elif len(code) > 1 and not is_script and size("code") > size(*data):
        kinds = ["code", "text"]
    else:
        kinds = data
    chosen = {path for k in kinds for path in by_kind[k]}
    unread = [path for k in ("archive", "tokens") if k not in kinds for path in by_kind[k]]
    if paths and (not chosen or (unread and sum(map(os.path.getsize, unread)) > size(*kinds))):
        others = unread or [path for path in paths if path not in by_kind["about"]] or paths
        raise UserError(
            f"{source} has no data that is read, or little beside files such as {others[0]}; "
            f"unpack or fetch the data, or name it with a pattern, as in '{source}/**/*.txt'"
        )
    if kinds != ["tokens"] and not any(by_kind[k] for k in TABLES if k in kinds):
        chosen |= {path for path in by_kind["about"] if kind(path) == "text"}  # one text of many
    for path in (path for path in paths if path not in chosen):
        why = "for describing the data" if path in by_kind["about"] else ""
        skipped[f"files skipped {why or f'for their ending {Path(path).suffix!r}'}"] += 1
    return [path for path in paths if path in chosen]


def saved_to_disk(folder: Path, split: str) -> list[str] | None:
    """The files of a split, if `datasets` wrote this folder with save_to_disk."""
    if (folder / "dataset_dict.json").is_file():
        if not (folder / split).is_dir():
            raise UserError(
                f"{folder} has no split {split!r}; name one of its folders with --split"
            )
        folder = folder / split
    elif not ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return None
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [str(folder / file["filename"]) for file in listed]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder}/state.json is damaged; save the data set again") from None
