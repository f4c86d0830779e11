"""Train several arms on the same seeds and data, then write results.csv and loss.png.

    python compare.py --out_dir=out/demo
    python compare.py my.yaml --seeds=3 --arms=causal,mixed --arms="mask=window window=8"
    python compare.py RUN_DIR RUN_DIR ... --out_dir=DIR        # report on runs that exist

An arm is a file in configs/masks/, a mask, a YAML file or key=value pairs, or several of these
with spaces between. It overrides the shared settings. The others are compared with the first arm.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from attention.facts import layer_masks
from report import plot, table
from report.arms import Arm, Run, find_arms
from store.identity import slug
from store.settings import resolve
from system import cli
from system.errors import UserError, one_line_errors
from system.values import written

DEFAULT_ARMS = "causal,prefix,window,control"
PARSER = cli.Parser(__doc__, cli.TRAIN_KEYS)
PARSER.add_argument("--arms", action="append", help=f"may be repeated (default: {DEFAULT_ARMS})")
PARSER.add_argument("--seeds", type=int, help="runs of each arm, from --seed up (default: 1)")
IS_MAIN = os.environ.get("RANK", "0") == "0"


def read_arms(texts: list[str]) -> dict[str, dict[str, Any]]:
    """Each arm's name and its own settings."""
    arms: dict[str, dict[str, Any]] = {}
    for spec in (spec for text in texts for spec in ([text] if "=" in text else text.split(","))):
        words = [spec] if Path(spec).is_file() else spec.split()
        parts = [PARSER.settings([argument(word)]) for word in words]
        if sum("mask" in part for part in parts) > 1:
            raise UserError(f"the arm {spec!r} names two masks; put commas between arms")
        name = " ".join(Path(w).stem if cli.is_config(w) else w.removeprefix("--") for w in words)
        if not slug(name) or slug(name) in map(slug, arms):
            raise UserError(f"the arm {spec!r} needs a name that differs from the others'")
        arms[name] = {key: value for part in parts for key, value in part.items()}
    return arms


def argument(word: str) -> str:
    if cli.is_config(word):
        return word
    if "=" in word:
        return "--" + word.removeprefix("--")
    shipped = cli.HOME / "configs" / "masks" / f"{word}.yaml"
    return str(shipped) if shipped.exists() else f"--mask={word}"


def train_arms(given: dict[str, Any], out_dir: Path) -> dict[str, list[Path]]:
    """Trains whatever is not finished, and returns each arm's folders."""
    arms, seeds = read_arms(given.pop("arms", [DEFAULT_ARMS])), given.pop("seeds", 1)
    if seeds < 1:
        raise UserError(f"seeds={seeds} is impossible: it must be 1 or more")
    if "mask" in given and all("mask" in arm for arm in arms.values()):
        raise UserError(f"every arm overrides mask={given['mask']}; name arms with --arms=A,B")
    shared = {"wandb_group": out_dir.name} | given
    configs = {name: resolve(shared | arm)[0] for name, arm in arms.items()}
    for name, cfg in configs.items():  # so that a mistake in the last arm shows before the first
        layer_masks(cfg)
        if (twin := next(other for other in configs if configs[other] == cfg)) != name:
            raise UserError(f"with the shared settings, the arms {twin} and {name} are the same")
        for key in ("tokenizer", "block_size", "eval_tokens", "val_fraction", "val_data"):
            if getattr(cfg, key) != getattr(next(iter(configs.values())), key):
                raise UserError(f"the arm {name} changes {key}, and so the targets that are scored")

    folders: dict[str, list[Path]] = {name: [] for name in arms}
    for i in range(seeds):
        for name, arm in arms.items():
            seed = configs[name].seed + i
            folders[name].append(out_dir / slug(name) / f"seed{seed}")
            if IS_MAIN:
                print(f"\n== {name}, seed {seed} ==", file=sys.stderr)
            train(shared | arm | {"seed": seed, "out_dir": folders[name][-1]})
    return folders


def train(settings: dict[str, Any]) -> None:
    """Under torchrun every rank starts a train.py, and those form the job."""
    flags = [f"--{key}={written(value)}" for key, value in settings.items()]
    child = subprocess.Popen([sys.executable, cli.HOME / "train.py", *flags])
    numbers = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, lambda n, _: child.send_signal(n)) for number in numbers]
    if code := child.wait():
        sys.exit(code if code > 0 else 128 - code)
    for number, handler in zip(numbers, before):
        signal.signal(number, handler)


def compare(given: dict[str, Any], folders: list[str]) -> None:
    out_dir = Path(given.pop("out_dir", "out/compare"))
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"there is no folder {folder}; to name arms, write --arms=A,B")
    if folders and given:
        raise UserError(f"{folders[0]} names an existing run, so --{min(given)} has no effect")
    trained = {} if folders else train_arms(given, out_dir)
    if not IS_MAIN:
        return
    arms = [Arm(name, list(map(Run, runs))) for name, runs in trained.items()]
    arms = arms or find_arms(list(map(Path, folders)))
    results, notes = table.summarise(arms)
    out_dir.mkdir(parents=True, exist_ok=True)
    table.write_csv(results, out_dir / "results.csv")
    plot.draw(arms, out_dir / "loss.png")
    print("", table.table(results), "", *notes, sep="\n")
    print(f"Wrote {out_dir / 'results.csv'} and {out_dir / 'loss.png'}")


if __name__ == "__main__":
    with one_line_errors():
        compare(*PARSER.read())
