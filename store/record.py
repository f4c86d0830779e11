"""run.json: which experiment a folder holds, and which code has worked on it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from config import EXPERIMENT, SETTINGS
from system.errors import UserError
from system.files import write_text
from system.values import stored

RUN_FILE, FORMAT = "run.json", 2
LATEST, BEST = "checkpoint.safetensors", "best.safetensors"


@dataclass
class Record:
    id: str
    # The settings that decide the numbers, and fingerprints of the data, rules and scored targets.
    experiment: dict[str, Any]
    # Each version of the source that has trained it: from which `step`, its `copy` in the folder,
    # the digests of its `files`, the `commit`, `python` and `torch`. Format 1 kept none.
    code: list[dict[str, Any]] = field(default_factory=list)
    allowed_edits: list[list[str]] = field(default_factory=list)  # the files, for each time
    dtypes: list[str] = field(default_factory=list)
    # Of init_from: the fingerprint of its `weights`, and of a run its `step`, `record` and `data`.
    start: dict[str, Any] = field(default_factory=dict)
    saved: bool = False  # whether it has had a checkpoint
    format: int = FORMAT

    def predated(self) -> dict[str, Any]:
        """The settings that came after this run, each with the value that reproduces it."""
        later = [s for s in SETTINGS.values() if s.name not in self.experiment]
        return {s.name: s.before for s in later if s.group in EXPERIMENT}

    def settings(self) -> dict[str, Any]:
        return {key: stored(value) for key, value in self.predated().items()} | self.experiment

    def write(self, folder: Path) -> None:
        write_text(folder / RUN_FILE, json.dumps(asdict(self) | {"format": FORMAT}, indent=1))


def read_record(folder: Path) -> Record:
    try:
        content = {"format": 1} | json.loads((folder / RUN_FILE).read_bytes())
        if content["format"] > FORMAT:
            raise UserError(f"{folder} has format {content['format']}; upgrade nanomask")
        if not content["experiment"].keys() >= {"max_iters", "mask_rules", "extended_from"}:
            raise ValueError
        return Record(**content)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{folder} is not a run's folder: it has no readable {RUN_FILE}") from None
