"""Where prepared corpora and indexes are kept, and the lock that lets one process build each."""

import functools
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

from system import errors, source
from system.errors import UserError
from system.files import replacing


def entry(kind: str, *key: object) -> Path:
    root = Path(os.environ.get("NANOMASK_CACHE") or "~/.cache/nanomask").expanduser()
    return root / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}"


def stamps(paths: Iterable[Path | str]) -> list[tuple[str, int, int, int]]:
    """Changes whenever a file does: ctime moves even if a copy puts the old mtime back."""
    stats = ((os.path.abspath(path), os.stat(path)) for path in paths)
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


@functools.cache
def crc(name: str, *stamp: int) -> int:
    total = 0
    with open(name, "rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def checksums(paths: list[Path]) -> list[int]:
    """The files are read again only once one of them has changed."""
    now = stamps(paths)
    return value(entry("checksums", now), lambda: [crc(*stamp) for stamp in now])


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits without limit. The system frees the lock if its holder dies."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = Path(f"{path}.lock")
    with FileLock(lock):
        try:
            yield
        except UserError:
            lock.unlink(missing_ok=True)  # while it is held, so whoever waits locks a new one
            raise


def is_whole(path: Path) -> bool:
    try:
        return int(Path(f"{path}.crc").read_bytes()) == crc(*stamps([path])[0])
    except (OSError, ValueError):
        return False


def built(path: Path, write: Callable[[BinaryIO], object]) -> Path:
    """The file, which one process writes first if it is missing or damaged."""
    if not is_whole(path):
        with locked(path):
            if not is_whole(path):
                with replacing(path) as partial, partial.open("wb") as file:
                    write(file)
                Path(f"{path}.crc").write_text(str(crc(*stamps([path])[0])))
    return path


def value(path: Path, make: Callable[[], Any]) -> Any:
    return json.loads(
        built(path, lambda file: file.write(json.dumps(make()).encode())).read_bytes()
    )


def of_model_folder(folder: Path, read: Callable[[Path], Any], code: str) -> Any:
    """What `read`, in the file `code`, gets from transformers, whose import takes seconds."""

    def make() -> Any:
        try:
            return read(folder)
        except UserError:
            raise
        except Exception as error:  # json, tokenizers and transformers each raise their own kinds
            raise UserError(f"transformers cannot read {folder}: {error!r}") from error

    files = sorted(p for p in folder.iterdir() if p.is_file() and p.suffix != ".safetensors")
    key = stamps(files), source.digest(code), metadata.version("transformers")
    return value(entry(read.__name__, key), make)


@functools.cache
def say_once(message: str) -> None:
    """For what is found again whenever the data is opened, by each rank and each arm."""
    errors.say(message)


def say(message: str) -> None:
    print(message, file=sys.stderr)
