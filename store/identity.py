"""What makes two runs the same experiment, and so which folder a command belongs to."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from attention import facts
from config import EXPERIMENT, Config, keys
from data.heldout import HeldOut
from data.objective import Objective
from data.prepare import Data
from store import code
from store.metrics import read_metrics
from store.record import BEST, LATEST, RUN_FILE, Record, read_record
from system import source
from system.errors import UserError, say
from system.values import written


def slug(text: str) -> str:
    return re.sub(r"[^\w.=]+", "-", text).strip("-.")[:120]


def experiment(cfg: Config, data: Data) -> dict[str, Any]:
    """All but the code that decides a run's numbers. Data and rules count by their fingerprints."""
    return cfg.stored(*EXPERIMENT) | {
        "tokenizer": cfg.tokenizer,
        "mask_rules": facts.fingerprint(cfg),
        "data_content": data.train.fingerprint,
        "validation_targets": HeldOut(data, cfg).fingerprint,
        "extended_from": [],  # earlier values of max_iters: the rate followed their schedules
    }


def effective(cfg: Config) -> dict[str, Any]:
    """The experiment's settings, less those that change nothing: equal for equal arms."""
    masks, objective = facts.layer_masks(cfg), Objective.of(cfg)
    plain = [not m.asks("progress") and facts.band(m, 1.0) == cfg.block_size for m in masks]
    others = [mask for mask, is_causal in zip(masks, plain) if not is_causal]
    asked, muon = {key for mask in others for key in mask.fixed}, cfg.optimizer == "muon"
    matters = {key: key in asked for key in (*cfg.of_rules, *objective.ignored_settings())} | {
        "window": bool(asked & {"W", "window"}),
        "init": not cfg.init_from and cfg.can_start_with_induction,
        "rope_base": cfg.rope,
        "rope_scaling": cfg.rope,
        "muon_lr": muon,
        "muon_momentum": muon,
        "embedding_lr": muon and not cfg.tie_embeddings,
    }
    if cfg.eval_only:
        scoring = [
            "init_from",
            "block_size",
            "eval_tokens",
            "eval_only",
            "lookahead_scoring",
            "seed",
        ]
        matters |= {key: False for key in keys("train") if key not in scoring}
    used = source.attributes() | asked
    settings = {k: v for k, v in cfg.stored(*EXPERIMENT).items() if matters.get(k, k in used)}
    settings["mask"] = ["causal" if is_causal else m.name for m, is_causal in zip(masks, plain)]
    if "window" in settings:
        settings["window"] = [m.fixed.get("W", m.fixed.get("window")) for m in others]
    return settings | dict(
        n_kv_head=cfg.kv_heads, head_size=cfg.head_dim, mlp_width=cfg.mlp_dim, norm_eps=cfg.eps
    )


def differences(record: Record, now: dict[str, Any]) -> dict[str, str]:
    """A setting that has since been removed is none, and an edited rule counts as code."""
    return {
        key: f"{key} is {written(was)} there and {written(now[key])} here"
        for key, was in record.settings().items()
        if now.get(key, was) != was and key not in ("mask_rules", "extended_from")
    }


def edits(record: Record, now: dict[str, Any], cfg: Config) -> list[str]:
    files = code.edited_since(record, cfg)
    same_rules = now["mask_rules"].startswith(record.experiment["mask_rules"])
    return files if same_rules or any("masks.py" in f for f in files) else [*files, "masks.py"]


def record_to_continue(cfg: Config, now: dict[str, Any]) -> Record | None:
    """That of out_dir, if its run has taken a step. Refuses another experiment, or other code."""
    folder = Path(cfg.out_dir)
    if not (folder / RUN_FILE).exists():
        return None
    record, log = read_record(folder), read_metrics(folder)
    if not (folder / LATEST).exists():
        # A run that ended before its first checkpoint starts again. Format 1 does not say which.
        evaluated = (folder / BEST).exists() or any("val_loss" in line for line in log)
        if record.saved or (record.format == 1 and evaluated and not cfg.eval_only):
            raise UserError(
                f"{folder} has lost its {LATEST}, and a new start would overwrite its history; "
                "put that file back, or choose another out_dir"
            )
        if not log:
            return None
    found = differences(record, now)
    if record.experiment["max_iters"] < cfg.max_iters:
        del found["max_iters"]
        record.experiment["extended_from"].append(record.experiment["max_iters"])
    if found:
        what = "; ".join(found.values())
        raise UserError(f"{folder} holds another experiment ({what}); choose another out_dir")
    if (files := edits(record, now, cfg)) and not cfg.allow_edits:
        what = f"{folder} was made by other code, in {', '.join(files)}, and is not continued"
        raise code.refusal(what, folder, record, f"train.py {folder}/config.yaml")
    return record


def adopted(record: Record, cfg: Config, given: Collection[str]) -> dict[str, Any]:
    """The values that keep a run as it began, for the later settings that the user left alone."""
    later = record.predated().items()
    return {key: was for key, was in later if key not in given and was != getattr(cfg, key)}


def place(cfg: Config, given: Collection[str], data: Data, start: dict[str, Any]) -> Config:
    """The settings with their out_dir: the one given, this command's earlier run, or a new one."""
    if cfg.out_dir:
        folder = Path(cfg.out_dir)
        return (
            joined(folder, read_record(folder), cfg, given) if (folder / RUN_FILE).exists() else cfg
        )
    edited = []
    for folder, record in earlier_runs(cfg):
        theirs = cfg if cfg.eval_only else replace(cfg, **adopted(record, cfg, given))
        same_start = record.start.get("weights", start.get("weights")) == start.get("weights")
        if not same_start or differences(record, theirs.stored(*EXPERIMENT)):
            continue  # told apart at less cost than below
        if not differences(record, now := experiment(theirs, data)):
            if not (files := edits(record, now, theirs)):
                return joined(folder, record, cfg, given)
            edited.append((folder, record, files))
    if edited and cfg.allow_edits:
        return joined(*edited[0][:2], cfg, given)
    if edited:
        folder, _, files = edited[0]
        say(
            f"{folder} has these settings but other code, in {', '.join(files)}: starting a new run"
        )
    identity = json.dumps([experiment(cfg, data), code.digests(cfg), start.get("weights")])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return replace(cfg, out_dir=f"out/{slug(cfg.mask)}-{digest[:8]}")


def earlier_runs(cfg: Config) -> Iterator[tuple[Path, Record]]:
    """Those under out/ that got their names here, the latest first."""
    files = Path("out").glob(f"{slug(cfg.mask)}-{'[0-9a-f]' * 8}/{RUN_FILE}")
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        with suppress(UserError):
            yield file.parent, read_record(file.parent)


def joined(folder: Path, record: Record, cfg: Config, given: Collection[str]) -> Config:
    kept = adopted(record, cfg, given)
    if kept:
        values = " ".join(f"{key}={written(value)}" for key, value in kept.items())
        say(f"{folder} is older than some settings, and keeps {values}")
    return replace(cfg, out_dir=str(folder), **kept)
