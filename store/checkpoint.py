"""Checkpoints: one safetensors file, with the settings and the run's tally in its header."""

import json
import sys
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attention import facts
from config import EXPERIMENT, Config
from data.packing import Cursor
from data.vocabulary import Vocabulary
from model import GPT
from store import behaviour, code
from store.record import Record
from system.errors import UserError, say
from system.files import replacing

FORMAT = 2


@dataclass
class Tally:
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
    path: Path,
    model: GPT,
    record: Record,
    tally: Tally,
    optimizer: dict[str, Tensor] | None,
    vocabulary: Vocabulary | None,
) -> None:
    # Copies, since weights that are shared by hand cannot be saved as they are.
    weights = {n: w.to("cpu", copy=True).contiguous() for n, w in model.state_dict().items()}
    tensors = {f"model.{name}": weight for name, weight in weights.items()}
    tensors |= {
        f"optimizer.{name}": value.contiguous() for name, value in (optimizer or {}).items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"the run diverged by step {tally.step}, so {path} is left as it was")
    tensors["probe"] = behaviour.probe(model.cfg, model.vocab_size, weights)
    if vocabulary:
        packed = bytearray(json.dumps(vars(vocabulary)).encode())
        tensors["vocabulary"] = torch.frombuffer(packed, dtype=torch.uint8)
    header = {"format": FORMAT, "config": model.cfg.stored(), "vocab_size": model.vocab_size}
    header |= {"record": asdict(record), "progress": asdict(tally)}
    header |= {"resumable": optimizer is not None, "checksums": checksums(tensors)}
    text = json.dumps(header)
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, {"nanomask": text, "crc": str(zlib.crc32(text.encode()))})
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {path} ({error}); the last checkpoint is whole, "
            "so make room and run the same command again"
        ) from None


def checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    return {n: zlib.crc32(x.flatten().view(torch.uint8).numpy().data) for n, x in tensors.items()}


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}); restore a copy of it") from None


def load_weights(
    model: GPT, weights: dict[str, Tensor], source: object, assign: bool = False
) -> None:
    """With allow_edits, layers may have come or gone since, and the new ones start afresh."""
    own = model.state_dict()
    for name in own.keys() & weights.keys():
        if own[name].shape != weights[name].shape:
            raise UserError(
                f"{name} has the shape {tuple(weights[name].shape)} in {source}, and "
                f"{tuple(own[name].shape)} by its settings and model.py; undo any edit to those"
            )
    if unmatched := sorted(own.keys() ^ weights.keys()):
        what = f"{source} and model.py differ in {len(unmatched)} weights, such as {unmatched[0]}"
        if not model.cfg.allow_edits:
            raise UserError(f"{what}; undo that edit, or pass --allow_edits=true")
        say(f"{what}; those that are new start untrained")
        model.initialise()
    model.load_state_dict(weights, strict=False, assign=assign)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, open_tensors(path)
        self.verified: set[str] = set()
        stored = self.file.metadata() or {}
        text = stored.get("nanomask", "{}")
        if stored.get("crc") not in (None, str(zlib.crc32(text.encode()))):
            raise UserError(f"{path} is damaged in its header; restore a copy of it")
        self.header = header = json.loads(text)
        if not header:
            raise UserError(
                f"{path} is not a nanomask checkpoint; for an open model, name its folder"
            )
        if header["format"] > FORMAT:
            raise UserError(
                f"{path} has format {header['format']}, and this nanomask reads up to {FORMAT}; "
                "upgrade nanomask"
            )
        self.cfg, self.tally = Config.restored(header["config"]), Tally(**header["progress"])
        if header["format"] > 1:
            self.record = Record(**header["record"])
        else:
            known = self.cfg.stored(*EXPERIMENT, "data") | {"mask_rules": header["rules"]}
            self.record = Record("", known, format=1)

    @property
    def vocab_size(self) -> int:
        return self.header.get("vocab_size") or len(self.tensor("model.token_embedding"))

    @property
    def has_vocabulary(self) -> bool:
        return "vocabulary" in self.file.keys()  # noqa: SIM118

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(**json.loads(self.tensor("vocabulary").numpy().tobytes()))

    def require_same_rules(self) -> None:
        """The name of the mask that the model was trained with must still mean that mask."""
        if not facts.fingerprint(self.cfg).startswith(self.record.experiment["mask_rules"]):
            raise self.refusal(
                f"in masks.py, {self.cfg.mask} is not the rule that {self.path} was trained with"
            )

    def require_same_function(self, allow_edits: bool) -> None:
        """By what the model computes, so that a refactoring or a new torch passes."""
        if self.header["format"] == 1:
            return say(
                f"{self.path} is of format 1, which cannot tell if model.py was edited since"
            )
        try:
            now = behaviour.probe(self.cfg, self.vocab_size, self.part("model"))
        except RuntimeError:
            what = f"the weights in {self.path} no longer fit the model"
        else:
            if not (off := behaviour.deviation(now, self.tensor("probe"))):
                return
            what = f"the weights in {self.path} give logits up to {off:.2g} from those when saved"
        if edits := code.edited_since(self.record, self.cfg):
            what += f", after edits in {', '.join(edits)}"
        if not allow_edits:
            raise self.refusal(what)
        say(f"{what}; going on, as allow_edits says")

    def refusal(self, what: str) -> UserError:
        return code.refusal(what, self.path.parent, self.record, f"{Path(sys.argv[0]).name} ...")

    def tensor(self, name: str) -> Tensor:
        tensor, known = self.file.get_tensor(name), self.header.get("checksums")
        if known and name not in self.verified:  # format 1 has none
            if checksums({name: tensor})[name] != known.get(name):
                raise UserError(f"{self.path} is damaged in {name}; restore a copy of it")
            self.verified.add(name)
        return tensor

    def part(self, part: str) -> dict[str, Tensor]:
        names = [name for name in self.file.keys() if name.startswith(f"{part}.")]  # noqa: SIM118
        return {name.partition(".")[2]: self.tensor(name) for name in names}

    def optimizer(self) -> dict[str, Tensor]:
        state = self.part("optimizer")
        if not self.header.get("resumable", state):
            raise UserError(
                f"{self.path} holds no optimiser state, as if it were best.safetensors; restore "
                f"the checkpoint, or start a new run with --init_from={self.path}"
            )
        return state if self.header["format"] > 1 else optimizer_of_format_1(state)


def optimizer_of_format_1(old: dict[str, Tensor]) -> dict[str, Tensor]:
    """That format had its own names for AdamW's moments, and one count of updates for all."""
    state = {"scaler.scale#": old["loss_scale"]} if old["loss_scale"] > 1 else {}
    for key, tensor in old.items():
        weight, _, moment = key.rpartition(".")
        if moment == "momentum":
            state[f"{weight}.Muon.momentum"] = tensor
        elif moment == "mean":
            state[f"{weight}.AdamW.exp_avg"] = tensor
            state[f"{weight}.AdamW.exp_avg_sq"] = old[f"{weight}.square"]
            state[f"{weight}.AdamW.step"] = old["updates"].float()
    return state
