"""The arms that a comparison is to run: from --arms, from runs that exist, and by a sweep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config import Config
from report.arms import find_arms
from store import identity
from store.identity import slug
from system import cli
from system.errors import UserError

# No part of an experiment, yet arms may differ in these alone, to compare precision or speed.
EXECUTION = ("dtype", "attention", "compile", "device", "micro_batch_size")
Settings = dict[str, Any]
read_settings = cli.Parser(None, cli.TRAIN_KEYS).settings


@dataclass
class Plan:
    """An arm that is yet to be run. `swept` and `value` are as in Arm."""

    name: str
    own: Settings  # these override the shared ones
    seeds: list[Settings]  # what sets each of its runs apart
    swept: str = ""
    value: Any = None

    def runs(self, shared: Settings, out_dir: Path) -> list[Settings]:
        runs = []
        for run in self.seeds:
            folder = out_dir / slug(self.name) / f"seed{run['seed']}"
            runs.append(run | shared | self.own | {"seed": run["seed"], "out_dir": str(folder)})
        return runs


def read_arms(texts: list[str]) -> dict[str, Settings]:
    """Each arm's name and its own settings."""
    arms: dict[str, Settings] = {}
    for spec in (spec for text in texts for spec in ([text] if "=" in text else text.split(","))):
        words = [spec] if Path(spec).is_file() else spec.split()
        parts = [read_settings([argument(word)]) for word in words]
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


def plan_training(shared: Settings, specs: list[str], seeds: int) -> list[Plan]:
    arms, plans = read_arms(specs), []
    if not 1 <= seeds <= 1000:
        raise UserError(f"seeds={seeds} is impossible: it must be from 1 to 1000")
    if "mask" in shared and all("mask" in arm for arm in arms.values()):
        raise UserError(f"every arm overrides mask={shared['mask']}; name arms with --arms=A,B")
    for name, own in arms.items():
        cfg, _ = resolved(shared | own)
        if seeds > 1 and (cfg.eval_only or (cfg.init_from and not cfg.max_iters)):
            raise UserError(
                f"seeds={seeds} would score the same weights again; train several seeds, "
                "then score them with: compare.py THEIR_DIR --eval_only --out_dir=NEW_DIR"
            )
        plans.append(Plan(name, own, [{"seed": cfg.seed + i} for i in range(seeds)]))
    return plans


def plan_scoring(folders: list[Path], out_dir: Path) -> list[Plan]:
    """Each run that exists, scored again in the same arm and under the same seed."""
    if any(out_dir.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise UserError(f"out_dir={out_dir} lies among the runs to be scored; choose a new one")
    plans = []
    for arm in find_arms(folders):
        seeds = []
        for seed, run in arm.by_seed().items():
            source: Settings = {"init_from": str(run.folder)}
            if run.stored["eval_only"]:  # it has no weights of its own, but says whose it scored
                source = read_settings([str(run.folder / "config.yaml")])
                source.pop("lookahead_scoring", None)
            seeds.append(source | {"seed": seed})
        plans.append(Plan(arm.name, {}, seeds))
    return plans


def plan_sweep(plans: list[Plan], shared: Settings, sweeps: list[str]) -> tuple[str, list[Plan]]:
    """The key, and each arm at each value: only once if it sets the key or is not affected."""
    key, _, texts = sweeps[0].partition("=")
    if len(sweeps) > 1 or "," not in texts or key in ("seed", "out_dir", "arms", "seeds", "sweep"):
        raise UserError(f"sweep={sweeps[-1]} is impossible: give one, as in --sweep=window=8,16,32")
    values = {text: read_settings([f"--{key}={text}"])[key] for text in texts.split(",")}
    points = []
    for plan in plans:
        runs = [plan.seeds[0] | shared | {key: value} | plan.own for value in values.values()]
        configs = (resolved(run)[0] for run in runs)
        first, *others = (distinction(cfg) | cfg.stored("data") for cfg in configs)
        if all(other == first for other in others):
            points.append(plan)
            continue
        for text, value in values.items():
            name, own = f"{plan.name} {key}={text}", plan.own | {key: value}
            points.append(Plan(name, own, plan.seeds, plan.name, value))
    if len(points) == len(plans):
        raise UserError(f"sweep={sweeps[0]} changes no arm: each sets {key} itself or ignores it")
    return key, points


def resolved(settings: Settings) -> tuple[Config, Any]:
    from store.settings import resolve  # it imports the model, which a report does without

    return resolve(settings)


def distinction(cfg: Config) -> Settings:
    """Arms that are equal in this, and have equal data, are the same arm."""
    return identity.effective(cfg) | {key: getattr(cfg, key) for key in EXECUTION}
