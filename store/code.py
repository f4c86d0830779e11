"""The code that decides a run's numbers, and what follows when it has been edited."""

import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

from config import Config
from masks import MASKS
from store.record import Record
from system import source
from system.errors import UserError

# These files check, store or report, or count by what they give: tokens, weights, rules, settings.
BYSTANDERS = (
    *("store/", "report/", "masks.py"),
    *(f"attention/{name}.py" for name in ("check", "mfu", "proof")),
    *(f"data/{name}.py" for name in ("prepare", "tokenizer", "cache", "overlap")),
    *(f"system/{name}.py" for name in ("cli", "errors", "files", "source", "values")),
)


def digests(cfg: Config) -> dict[str, str]:
    """Of each file that training imports, and of each rule in use."""
    found = source.digests("train.py", skipping=BYSTANDERS)
    found["store/start.py"] = source.digest("store/start.py", "Start")  # it builds the model
    for name in sorted({MASKS[name].__name__ for name in cfg.pattern if name in MASKS}):
        found[f"masks.py ({name})"] = source.digest("masks.py", name)
    return found


def changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Also a file that only one imports; but not a rule or a parent that only one has."""
    if not (before and now):
        return []
    optional = ("masks.py", "start.")
    files = (f for f in now | before if (f in before and f in now) or not f.startswith(optional))
    return [file for file in files if before.get(file) != now.get(file)]


def edited_since(record: Record, cfg: Config) -> list[str]:
    return changed(record.code[-1]["files"], digests(cfg)) if record.code else []


def refusal(what: str, folder: Path, record: Record | None, command: str) -> UserError:
    """`what` has changed. Names both ways on."""
    copy = folder / record.code[-1]["copy"] if record and record.code else None
    back = (
        f"run the saved copy (python {copy}/{command})" if copy and copy.is_dir() else "undo that"
    )
    return UserError(f"{what}: {back}, or pass --allow_edits=true to go on with today's code")


def keep_copy(folder: Path, record: Record, cfg: Config, step: int) -> None:
    """Adds the code that is about to run to the record, unless it is the latest there."""
    version: dict[str, Any] = {"files": digests(cfg), "torch": torch.__version__}
    version["python"] = platform.python_version()
    if record.code and record.code[-1].items() >= version.items():
        return
    copy = f"source{len(record.code) + 1}" if record.code else "source"
    source.copy_to(folder / copy)
    record.code.append({"step": step, "copy": copy, "commit": commit()} | version)


def commit() -> str | None:
    if not (source.HOME / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        done = subprocess.run(command, cwd=source.HOME, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return done.stdout.strip() or None
