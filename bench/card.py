"""Check a new GPU: the GPU tests, then the benchmarks, into a report to paste. Needs no network.

Each line is written as it comes. A job that overruns its share of the time is cut off and said to
be; name it alone to give it all of the time.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from bench.common import ROOT

# Each job's weight in sharing out the time that is left. The most telling come first.
JOBS = {"tests": 5, "throughput": 9, "long_context": 5, "sampling": 1, "attention": 1}


def command(job: str, toy: bool) -> list[str]:
    if job == "tests":
        chosen = ["-k", "kernel_table"] if toy else ["-m", "gpu"]
        return [
            "-m",
            "pytest",
            "-v",
            "--no-header",
            "--tb=line",
            "--disable-warnings",
            "-rf",
            *chosen,
            "tests/attention/test_gpu_paths.py",
        ]
    return ["-m", "bench", "--suite=gpu", "--bare", job, *(["--toy"] if toy else [])]


def output(arguments: list[str], seconds: float) -> Iterator[str]:
    """A Python process's lines. Raises if it fails, or is still running after `seconds`."""
    line = [sys.executable, "-u", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(line, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:

        def stop() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the train.py that it may have started

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            yield from process.stdout
            process.wait()
        finally:
            overran = timer.finished.is_set()
            timer.cancel()
            stop()
    if process.returncode:
        raise ChildProcessError("cut off" if overran else "FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.card", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"all by default; of {', '.join(JOBS)}")
    parser.add_argument("--report", type=Path, default=Path("out/card.md"), help="is added to")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all jobs together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which also run on a CPU")
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")
    if not (torch.cuda.is_available() or args.toy):
        parser.error("torch finds no CUDA card here; --toy shows the command on a CPU")
    jobs, deadline, failed = args.jobs or list(JOBS), time.monotonic() + 60 * args.minutes, False

    args.report.parent.mkdir(parents=True, exist_ok=True)
    with args.report.open("a", buffering=1, encoding="utf-8") as report:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=report)

        name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        write(f"## {name}{', toy sizes' if args.toy else ''}\n")
        write(
            f"torch {torch.__version__}, Python {platform.python_version()}, {time.strftime('%F')}"
        )
        for i, job in enumerate(jobs):
            write(f"\n### {job}\n")
            started, result = time.monotonic(), "done"
            share = (deadline - started) * JOBS[job] / sum(JOBS[later] for later in jobs[i:])
            try:
                for line in output(command(job, args.toy), share):
                    write("    " + line.rstrip())
            except ChildProcessError as error:
                result, failed = str(error), True
            write(f"\n{job}: {result} after {time.monotonic() - started:.0f} s")
    sys.exit(failed)


if __name__ == "__main__":
    main()
