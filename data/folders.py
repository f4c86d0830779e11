"""Which files a path or a pattern stands for, and what kind of data each name promises."""

import glob
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from system.errors import UserError

MANIFEST = "nanomask.json"  # describes a prepared folder
LENGTHS = "byte_lengths.npy"
OUR_NAMES = re.compile(rf"(train|val)_(\d{{6}}\.bin|pairs\.int32)|{re.escape(LENGTHS)}")
ENDINGS = {
    "text": "txt text md rst",
    "json": "json jsonl ndjson jsonlines ldjson",
    "csv": "csv tsv",
    "arrow": "parquet arrow feather",
    "tokens": "bin npy",
    "code": "py pyi c h cc cpp hpp cu cuh rs go java kt scala cs swift js jsx ts tsx rb php lua pl "
    "r jl hs ml ex clj dart zig sh sql lean",
    "archive": "zip tar tgz 7z rar lz4 npz pkl h5 hdf5 sqlite avro orc mds tfrecord xlsx pdf doc "
    "docx odt rtf epub ipynb",
    "other": "png jpg jpeg gif svg webp mp3 wav flac mp4 pt pth ckpt safetensors onnx so",
}
KINDS = {ending: kind for kind, endings in ENDINGS.items() for ending in endings.split()}
TABLES = "json", "csv", "arrow"
COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zstd)$")
PART = re.compile(r"([._-]\d+(-of-\d+)?|\.a[a-z])$")  # as in part.jsonl.00
NOT_IDS = re.compile(r"mask|label|byte_lengths")  # arrays that lie beside token files
ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|contributing|requirements)([_-]\w+)?"
    r"(\.md|\.rst|\.txt)?|(dataset_infos?|package|package-lock|tsconfig)\.json"
)
LOADS_DATA = re.compile(rb"BasedBuilder|load_dataset\(")
# A folder with a file named on the left has the files on the right from a program, and not as data.
WRITTEN = {
    ".lock": r"run\.json|metrics\.jsonl|config\.yaml|\w+\.safetensors|source\d*|wandb",
    "run.json config.yaml": r"run\.json|metrics\.jsonl|source\d*|wandb",
    "results.csv loss.png": r"(results|curves)\.csv",
    MANIFEST: f"{re.escape(MANIFEST)}|{OUR_NAMES.pattern}",
    "config.json model.safetensors": ".*",
    "pyvenv.cfg": ".*",
}


@cache
def ending(name: str) -> str:
    bare = PART.sub("", COMPRESSED.sub("", os.path.basename(name).lower()))
    return os.path.splitext(bare)[1][1:]


def kind(name: str) -> str:
    found = KINDS.get(ending(name), "")
    return "other" if found == "tokens" and NOT_IDS.search(os.path.basename(name)) else found


def matches(source: str) -> list[str]:
    """The path itself if it exists, and else what it matches as a pattern."""
    source = os.path.expanduser(source)
    found = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    return sorted(found, key=lambda path: path.split("/"))


def left_out(folder: str) -> re.Pattern:
    """The names in this folder that are hidden, or are a program's output."""
    names = set(os.listdir(folder))
    outputs = [files for signs, files in WRITTEN.items() if names.issuperset(signs.split())]
    return re.compile("|".join([r"\..*|__pycache__|node_modules", *outputs]))


def walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Each file once, at any depth."""
    real, unwanted = os.path.realpath(folder), left_out(folder)
    seen.add(real)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        target = os.path.realpath(entry) if entry.is_symlink() else f"{real}/{entry.name}"
        if target in seen or unwanted.fullmatch(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, seen)
        elif entry.is_file() or not os.path.exists(entry):  # no FIFO; a dead link is an error later
            seen.add(target)
            yield entry.path


def files(source: str, notes: Counter[str]) -> list[str]:
    """A file that is named or matched is read whatever its ending. A folder gives its data."""
    paths, unwanted = matches(source), cache(left_out)
    spelled = {*Path(os.path.expanduser(source)).parts}  # what the user wrote out is wanted

    def is_wanted(path: Path) -> bool:
        steps = (x for x in (path, *path.parents) if x.name and x.name not in spelled)
        return not any(unwanted(x.parent).fullmatch(x.name) for x in steps)

    paths = [path for path in paths if is_wanted(Path(path))]
    folders = list(filter(os.path.isdir, paths))
    named = {os.path.realpath(p): p for p in paths if os.path.isfile(p) or not os.path.exists(p)}
    if not named:
        return data_among([file for x in folders for file in walk(x, set())], source, notes)
    if folders and "**" not in source:
        notes["folders skipped, which ** would enter"] += len(folders)
    has_tables = any(role(path) in TABLES for path in named.values())
    chosen = {path for path in named.values() if not has_tables or role(path) != "about"}
    return counted(list(named.values()), chosen, notes)


@cache
def role(path: str) -> str:
    return "about" if ABOUT.fullmatch(os.path.basename(path).lower()) else kind(path)


def size(paths: list[str]) -> int:
    """Text shrinks to about a quarter when it is compressed."""
    there = filter(os.path.exists, paths)
    return sum(os.path.getsize(path) * (4 if COMPRESSED.search(path) else 1) for path in there)


def data_among(paths: list[str], source: str, notes: Counter[str]) -> list[str]:
    by_role = defaultdict(list)
    for path in paths:
        by_role[role(path)].append(path)
    code, tables = by_role["code"], [path for table in TABLES for path in by_role[table]]
    chosen = tables + by_role["text"] or by_role["tokens"]
    # A few scripts beside data, or that would fetch it, are not a corpus of source code.
    are_scripts = len(code) <= 3 and (
        len(code) == 1 or chosen or any(LOADS_DATA.search(Path(p).read_bytes()) for p in code)
    )
    if not are_scripts and size(code) > size(chosen):
        chosen, tables, unread = code + by_role["text"], [], []
        notes["files read as source code"] += len(code)
    else:
        stems = {os.path.splitext(path)[0] for path in chosen}  # a.pdf is in a.txt
        others = (path for k in ("", "archive", "code", "tokens") for path in by_role[k])
        unread = [path for path in others if os.path.splitext(path)[0] not in stems]
    if paths and (not chosen or (unread and size(unread) > 2 * size(chosen))):
        largest = max(unread or paths, key=lambda path: size([path]))
        raise UserError(
            f"{source} has no data that is read, or little beside files such as {largest}; unpack "
            f"or fetch the data, or name its files with a pattern: --data='{source}/**/*.ENDING'"
        )
    if not tables and chosen is not by_role["tokens"]:
        chosen += [path for path in by_role["about"] if kind(path) == "text"]  # one text of many
    return counted(paths, set(chosen), notes)


def counted(paths: list[str], chosen: set[str], notes: Counter[str]) -> list[str]:
    for path in (path for path in paths if path not in chosen):
        why = "describing the data" if role(path) == "about" else f"their ending '.{ending(path)}'"
        notes[f"files skipped for {why}"] += 1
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
