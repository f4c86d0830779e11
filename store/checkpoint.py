"""Checkpoints: one safetensors file, with the settings and the run's progress in its header."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from config import Config
from data.packing import Cursor
from system.errors import UserError
from system.files import replacing

FORMAT = 2
LATEST, BEST = "checkpoint.safetensors", "best.safetensors"


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0  # of the source text, without padding or every_prefix's copies
    targets: int = 0  # that carried loss
    seconds: float = 0.0  # of training, without evaluation and checkpoints
    cursor: Cursor = (0, 0, 0)
    line: dict[str, Any] = field(default_factory=dict)  # this step's metrics, if it has any

    def advance(self, tokens: int, targets: int, cursor: Cursor) -> None:
        self.step += 1
        self.tokens += tokens
        self.targets += targets
        self.cursor, self.line = cursor, {}

    def totals(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("step", "tokens", "targets", "seconds")}


def save(
    path: Path, cfg: Config, rules: str, progress: Progress, **parts: dict[str, Tensor]
) -> None:
    """`rules` is the masks' fingerprint, and the parts are `model` and perhaps `optimizer`."""
    tensors = {f"{part}.{k}": v for part, state in parts.items() for k, v in state.items()}
    tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"the run diverged by step {progress.step}, so {path} is left as it was")
    header = {"format": FORMAT, "config": asdict(cfg), "rules": rules, "progress": asdict(progress)}
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, {"nanomask": json.dumps(header)})
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {path} ({error}); the last checkpoint is whole, "
            "so make room and run the same command again"
        ) from None


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}); restore a copy of it") from None


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.file = open_tensors(path)
        header = json.loads((self.file.metadata() or {}).get("nanomask", "{}"))
        if not header:
            raise UserError(f"{path} is not a nanomask checkpoint; for GPT-2, name its folder")
        if header["format"] > FORMAT:
            raise UserError(
                f"{path} has format {header['format']}, and this nanomask reads up to {FORMAT}; "
                "upgrade nanomask"
            )
        self.cfg, self.rules = Config(**header["config"]), header["rules"]
        self.format, self.progress = header["format"], Progress(**header["progress"])

    def part(self, part: str) -> dict[str, Tensor]:
        names = [name for name in self.file.keys() if name.startswith(f"{part}.")]  # noqa: SIM118
        return {name.partition(".")[2]: self.file.get_tensor(name) for name in names}

    def optimizer(self) -> dict[str, Tensor]:
        state = self.part("optimizer")
        return state if self.format > 1 else optimizer_of_format_1(state)


def optimizer_of_format_1(old: dict[str, Tensor]) -> dict[str, Tensor]:
    """That format had its own names for AdamW's moments, and one count of updates for all."""
    state = {"scaler.scale#": old["loss_scale"]} if old["loss_scale"] > 1 else {}
    for key, tensor in old.items():
        weight, _, moment = key.rpartition(".")
        if moment == "momentum":
            state[key] = tensor
        elif moment == "mean":
            state[f"{weight}.exp_avg"] = tensor
            state[f"{weight}.exp_avg_sq"] = old[f"{weight}.square"]
            state[f"{weight}.step"] = old["updates"].float()
    return state
