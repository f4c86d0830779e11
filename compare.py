"""Train several arms on the same seeds and data, then write their table and figures.

    python compare.py --out_dir=out/demo
    python compare.py my.yaml --seeds=3 --arms=causal,mixed --arms="mask=window window=8"
    python compare.py --seeds=3 --arms=causal,window --sweep=window=8,16,32
    python compare.py RUN_DIR RUN_DIR ... --out_dir=DIR               # report on runs that exist
    python compare.py RUN_DIR RUN_DIR ... --eval_only --out_dir=DIR   # score them again

An arm is a file in configs/masks/, a mask, a YAML file or key=value pairs, or several of these
with spaces between. It overrides the shared settings. The others are compared with the first arm.
"""

import gc
import os
import shlex
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from config import Config
from data import prepare
from report import plot, table
from report.arms import Arm, add_run, find_arms, require_same_targets
from report.results import Comparison
from report.runs import StoredRun
from store import code, identity
from store.identity import slug
from store.metrics import read_metrics
from store.record import RUN_FILE, read_record
from system import cli
from system.errors import UserError, one_line_errors, say
from system.machine import naming_memory

DEFAULT_ARMS = "causal,prefix,window,control"
PARSER = cli.Parser(__doc__, cli.TRAIN_KEYS)
PARSER.add_argument("--arms", action="append", help=f"may be repeated (default: {DEFAULT_ARMS})")
PARSER.add_argument("--seeds", type=int, help="runs of each arm, from --seed up (default: 1)")
PARSER.add_argument("--sweep", action="append", help="KEY=a,b,c: run each arm at each value")
# No part of an experiment, yet arms may differ in these alone, to compare precision or speed.
EXECUTION = ("dtype", "attention", "compile", "device", "micro_batch_size")
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
Settings = dict[str, Any]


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


def plan_training(shared: Settings, specs: list[str], seeds: int) -> list[Plan]:
    arms, plans = read_arms(specs), []
    if seeds < 1:
        raise UserError(f"seeds={seeds} is impossible: it must be 1 or more")
    if "mask" in shared and all("mask" in arm for arm in arms.values()):
        raise UserError(f"every arm overrides mask={shared['mask']}; name arms with --arms=A,B")
    for name, own in arms.items():
        cfg, _ = resolved(shared | own)
        if cfg.eval_only and seeds > 1:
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
                source = PARSER.settings([str(run.folder / "config.yaml")])
                source.pop("lookahead_scoring", None)
            seeds.append(source | {"seed": seed})
        plans.append(Plan(arm.name, {}, seeds))
    return plans


def plan_sweep(plans: list[Plan], shared: Settings, sweeps: list[str]) -> tuple[str, list[Plan]]:
    """The key, and each arm at each value: only once if it sets the key or is not affected."""
    key, _, texts = sweeps[0].partition("=")
    if len(sweeps) > 1 or "," not in texts or key in ("seed", "out_dir", "arms", "seeds", "sweep"):
        raise UserError(f"sweep={sweeps[-1]} is impossible: give one, as in --sweep=window=8,16,32")
    values = {text: PARSER.settings([f"--{key}={text}"])[key] for text in texts.split(",")}
    points = []
    for plan in plans:
        runs = [plan.seeds[0] | shared | {key: value} | plan.own for value in values.values()]
        first, *others = (distinction(resolved(run)[0]) for run in runs)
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
    """Arms that are equal in this are the same arm."""
    return identity.effective(cfg) | cfg.stored("data") | {k: getattr(cfg, k) for k in EXECUTION}


def predated(out_dir: Path, shared: Settings, cfg: Config) -> Settings:
    """What new runs need in order to match those here that are older than some settings."""
    kept: Settings = {}
    for file in sorted(out_dir.glob(f"*/seed*/{RUN_FILE}")):
        kept |= identity.adopted(read_record(file.parent), cfg, shared)
    if kept:
        say(f"{out_dir} is older than some settings, so all its runs keep {table.spelled(kept)}")
    return kept


def check(runs: dict[str, list[Settings]]) -> None:
    """So that a mistake in the last arm shows before the first is trained."""
    earlier: dict[str, tuple[Config, Settings]] = {}
    for name, seeds in runs.items():
        schedules = {}
        for settings in seeds:
            cfg, start = resolved(settings)
            experiment = identity.experiment(cfg, prepare.load(cfg, start.tokenizer(cfg)))
            schedules[check_folder(cfg, experiment)] = cfg.out_dir
        if len(schedules) > 1:
            raise UserError(
                f"{' and '.join(schedules.values())} would reach max_iters={cfg.max_iters} on "
                "different schedules, as a run's rate jumps when it is extended; add seeds "
                "before you raise max_iters, or choose a new out_dir"
            )
        for other, (theirs, their_experiment) in earlier.items():
            if distinction(cfg) == distinction(theirs):
                raise UserError(
                    f"the arms {other} and {name} are the same, or differ only in settings that "
                    "have no effect on them; drop one"
                )
            if experiment["validation_targets"] != their_experiment["validation_targets"]:
                keys = [k for k, v in cfg.stored().items() if theirs.stored().get(k) != v]
                changed = ", ".join(key for key in keys if key != "out_dir")
                raise UserError(
                    f"the arm {name} changes {changed}, and with that the targets that are scored; "
                    "all arms need the same validation data, tokenizer, block_size and eval_tokens"
                )
        earlier[name] = cfg, experiment


def check_folder(cfg: Config, experiment: Settings) -> tuple[int, ...]:
    """Refuses what training would. Returns the run's earlier values of max_iters."""
    folder = Path(cfg.out_dir)
    if not (folder / RUN_FILE).exists() or not read_metrics(folder):
        return ()
    record = read_record(folder)
    differences = identity.differences(record, experiment)
    schedule = tuple(record.experiment["extended_from"])
    if record.experiment["max_iters"] < cfg.max_iters:
        del differences["max_iters"]
        schedule += (record.experiment["max_iters"],)
    if differences:
        found = "; ".join(differences.values())
        raise UserError(f"{folder} holds another experiment ({found}); choose another out_dir")
    code.require_unedited(folder, record, cfg, identity.edits(record, experiment, cfg))
    return schedule if (folder / "checkpoint.safetensors").exists() else ()


def run_one(settings: Settings) -> None:
    """Under torchrun every rank does this. Nothing of one run is left for the next."""
    from train import train  # it imports the model, which a report does without

    # A signal that comes after a run's last step is too late to stop it, but shows in this pipe.
    caught, catching = os.pipe()
    os.set_blocking(catching, False)
    before = signal.set_wakeup_fd(catching)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        train(settings)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(before)
        os.close(catching)
        with open(caught, "rb") as pipe:
            stops = [number for number in pipe.read() if number in STOP_SIGNALS]
    if stops:
        say("stopped; the same command continues the comparison")
        sys.exit(128 + stops[0])
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def run_all(plans: list[Plan], shared: Settings, out_dir: Path) -> list[Arm]:
    """Runs whatever is not finished, a seed of every arm at a time, and reads the arms back."""
    cfg, _ = resolved(plans[0].runs(shared, out_dir)[0])
    shared = {"wandb_group": out_dir.name} | predated(out_dir, shared, cfg) | shared
    runs = {plan.name: plan.runs(shared, out_dir) for plan in plans}
    check(runs)
    for i in range(max(map(len, runs.values()))):
        for name in (name for name in runs if i < len(runs[name])):
            say(f"\n== {name}, seed {runs[name][i]['seed']} ==")
            run_one(runs[name][i])
    arms = []
    for plan in plans:
        found: list[Arm] = []  # several, if its seeds were made by different code or weights
        for settings in runs[plan.name]:
            add_run(found, StoredRun(Path(settings["out_dir"])), plan.name)
        arms += [replace(found[0], swept=plan.swept, value=plan.value), *found[1:]]
    return arms


def report(comparison: Comparison, out_dir: Path) -> None:
    rows, names = table.results(comparison), ["results.csv", "curves.csv", "loss.png", "loss.pdf"]
    print("", table.table(rows), "", *table.notes(comparison), sep="\n")
    out_dir.mkdir(parents=True, exist_ok=True)
    table.write_csv(rows, out_dir / "results.csv")
    table.write_csv(table.curves(comparison), out_dir / "curves.csv")
    plot.draw_curves(comparison, out_dir / "loss.png", out_dir / "loss.pdf")
    if comparison.sweep:
        plot.draw_sweep(comparison, out_dir / "sweep.png", out_dir / "sweep.pdf")
        names += ["sweep.png", "sweep.pdf"]
    print(f"Wrote {', '.join(names)} in {out_dir}")


def compare(given: Settings, sources: list[str]) -> None:
    out_dir, folders = Path(given.pop("out_dir", "out/compare")), list(map(Path, sources))
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"there is no folder {folder}; to name arms, write --arms=A,B")
    scoring = given.get("eval_only")
    idle = given.keys() & {"arms", "seeds", "seed", "init_from"} if scoring else given.keys()
    if folders and idle:
        raise UserError(
            f"{folders[0]} names an existing run, so --{min(idle)} has no effect; "
            "leave it out, or to score the run under other settings, pass those with --eval_only"
        )
    key, sweeps = "", given.pop("sweep", [])
    if folders and not scoring:
        arms = find_arms(folders)
    else:
        specs, seeds = given.pop("arms", [DEFAULT_ARMS]), given.pop("seeds", 1)
        plans = plan_scoring(folders, out_dir) if folders else plan_training(given, specs, seeds)
        if sweeps:
            key, plans = plan_sweep(plans, given, sweeps)
        arms = run_all(plans, given, out_dir)
    if os.environ.get("RANK", "0") == "0":
        listed = shlex.join(sources or [str(out_dir)])
        require_same_targets(arms, f"python compare.py {listed} --eval_only --out_dir=NEW_DIR")
        report(Comparison(arms, key), out_dir)


if __name__ == "__main__":
    with one_line_errors(), naming_memory("lower micro_batch_size, which keeps the same batches"):
        compare(*PARSER.read())
