"""Print nanomask's speed beside its baselines: on a GPU if there is one, else on the CPU."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from bench import finetuning, kernels, sampling, training
from config import Config
from system.machine import Machine

SUITES = {
    "cpu": {
        "attention": kernels.on_cpu,
        "gallery": kernels.gallery,
        "long_rows": training.long_rows,
        "step": training.step,
        "scaling": training.scaling,
        "overhead": training.overhead,
        "every_prefix": training.every_prefix,
        "sampling": sampling.on_cpu,
        "finetuning": finetuning.on_cpu,
        "startup": training.startup,
        "memory": training.memory,
    },
    "gpu": {
        "attention": kernels.on_gpu,
        "throughput": training.throughput,
        "long_context": training.long_context,
        "sampling": sampling.on_gpu,
    },
}

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument(
    "jobs", nargs="*", help=f"all by default; of {[list(s) for s in SUITES.values()]}"
)
parser.add_argument(
    "--suite", choices=SUITES, default="gpu" if torch.cuda.is_available() else "cpu"
)
parser.add_argument("--toy", action="store_true", help="tiny sizes, which only show that it runs")
parser.add_argument("--bare", action="store_true", help="print the results without headings")
args = parser.parse_args()
if unknown := set(args.jobs) - SUITES[args.suite].keys():
    parser.error(f"the {args.suite} suite has no job {min(unknown)}")
machine = Machine(Config(device="cpu" if args.suite == "cpu" else "auto"))
if not args.bare:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {machine}")
with tempfile.TemporaryDirectory() as folder:
    os.environ["NANOMASK_CACHE"] = str(Path(folder, "cache"))
    for name in args.jobs or SUITES[args.suite]:
        if not args.bare:
            print(f"\n== {name} ==", flush=True)
        SUITES[args.suite][name](Path(folder), args.toy)
