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
from dataclasses import replace
from pathlib import Path

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

import torch

from config import Config, Setting
from data import prepare
from report import plot, table
from report.arms import Arm, add_run, find_arms, require_same_targets
from report.plans import (
    Plan,
    Settings,
    distinction,
    plan_scoring,
    plan_sweep,
    plan_training,
    resolved,
)
from report.results import Comparison
from report.runs import StoredRun
from store import identity
from store.record import LATEST, RUN_FILE, read_record
from system import cli
from system.errors import UserError, one_line_errors, say
from system.machine import STOP_SIGNALS, Machine, Stopped, naming_memory, require_room

DEFAULT_ARMS = "causal,prefix,window,control"
SEEDS = Setting("seeds", int, 1, 1)
PARSER = cli.Parser(__doc__, cli.TRAIN_KEYS)
PARSER.add_argument("--arms", action="append", help=f"may be repeated (default: {DEFAULT_ARMS})")
PARSER.add_argument(
    "--seeds", type=SEEDS.read, help="runs of each arm, from --seed up (default: 1)"
)
PARSER.add_argument("--sweep", action="append", help="KEY=a,b,c: run each arm at each value")


def predated(out_dir: Path, shared: Settings, cfg: Config) -> Settings:
    """What new runs need in order to match those here that are older than some settings."""
    kept: Settings = {}
    for file in sorted(out_dir.glob(f"*/seed*/{RUN_FILE}")):
        kept |= identity.adopted(read_record(file.parent), cfg, shared)
    if kept:
        say(f"{out_dir} is older than some settings, so all its runs keep {table.spelled(kept)}")
    return kept


def check(runs: dict[str, list[Settings]], swept: set[str]) -> None:
    """So that a mistake in the last arm shows before the first is trained."""
    earlier: dict[str, tuple[Config, Settings]] = {}
    for name, seeds in runs.items():
        schedules = {}
        for settings in seeds:
            cfg, start = resolved(settings)
            require_room(cfg, Machine(cfg), start.vocab_size(cfg))
            experiment = identity.experiment(cfg, prepare.load(cfg, start.tokenizer(cfg)))
            schedules[check_folder(cfg, experiment)] = cfg.out_dir
        if len(schedules) > 1:
            raise UserError(
                f"{' and '.join(schedules.values())} would reach max_iters={cfg.max_iters} on "
                "different schedules, as a run's rate jumps when it is extended; add seeds "
                "before you raise max_iters, or choose a new out_dir"
            )
        for other, (theirs, their_experiment) in earlier.items():
            same_data = experiment["data_content"] == their_experiment["data_content"]
            same_targets = (
                experiment["validation_targets"] == their_experiment["validation_targets"]
            )
            ends_a_sweep = (name in swept) != (other in swept)  # as a window may, at the whole row
            if (
                same_data
                and same_targets
                and distinction(cfg) == distinction(theirs)
                and not ends_a_sweep
            ):
                raise UserError(
                    f"the arms {other} and {name} are the same, or differ only in settings that "
                    "have no effect on them; drop one"
                )
            if not same_targets:
                keys = [k for k, v in cfg.stored().items() if theirs.stored().get(k) != v]
                changed = ", ".join(key for key in keys if key != "out_dir")
                raise UserError(
                    f"the arm {name} changes {changed}, and with that the targets that are scored; "
                    "all arms need the same tokenizer, block_size and eval_tokens, and validation "
                    "text that is in the training data of none"
                )
        earlier[name] = cfg, experiment


def check_folder(cfg: Config, experiment: Settings) -> tuple[int, ...]:
    """Refuses what training would. Returns the run's earlier values of max_iters."""
    record = identity.record_to_continue(cfg, experiment)
    has_weights = Path(cfg.out_dir, LATEST).exists()
    return tuple(record.experiment["extended_from"]) if record and has_weights else ()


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
        raise Stopped(stops[0])
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def run_all(plans: list[Plan], shared: Settings, out_dir: Path) -> list[Arm]:
    """Runs whatever is not finished, a seed of every arm at a time, and reads the arms back."""
    cfg, _ = resolved(plans[0].runs(shared, out_dir)[0])
    shared = {"wandb_group": out_dir.name} | predated(out_dir, shared, cfg) | shared
    runs = {plan.name: plan.runs(shared, out_dir) for plan in plans}
    check(runs, {plan.name for plan in plans if plan.swept})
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
