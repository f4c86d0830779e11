"""Timing and synthetic data for the benchmarks."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from data.layout import Layout
from data.packing import TrainingRows
from data.shards import Writer

ROOT = Path(__file__).resolve().parents[1]
MASKS = ("causal", "prefix", "window")
SIGMA = 1.044  # of the logarithm of FineWeb's document lengths: median 400 tokens, mean 690


def race(
    jobs: dict[str, Callable[[], object]], rounds: int, average: Callable = statistics.median
) -> dict[str, float]:
    """Each job's average seconds. The jobs take turns, after a round that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: average(seconds[1:] or seconds) for name, seconds in times.items()}


def document_bounds(tokens: int, mean: float) -> np.ndarray:
    """Lognormal lengths with FineWeb's spread."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(mean) - SIGMA**2 / 2, SIGMA, int(tokens / mean) + 1)
    return np.cumsum([0, *lengths.astype(int) + 2])


def layouts(size: int, mean: float, count: int, rows: int = 1) -> list[Layout]:
    """As the packer makes them, with its prefixes."""
    stream, made = TrainingRows(document_bounds(300 * size, mean), size, seed=0), []
    for _ in range(count):
        pieces = []
        for row in stream.take(rows):
            gap = size - sum(piece.length for piece in row)
            pieces += [(piece.length, piece.split) for piece in row] + ([(gap, 1)] if gap else [])
        made.append(Layout.of(*torch.tensor(pieces).T.contiguous(), size))
    return made


def write_shards(folder: Path, tokens: int, mean: float, vocab_size: int) -> Path:
    """Random tokens in documents of that mean length, in llm.c's layout."""
    if folder.exists():
        return folder
    folder.mkdir()
    for side, count in (("train", tokens), ("val", 20 * int(mean))):
        bounds = document_bounds(count, mean)
        ids = np.random.default_rng(count).integers(
            vocab_size - 1, size=bounds[-1], dtype=np.uint16
        )
        ids[bounds[:-1]] = vocab_size - 1
        writer = Writer(folder, side, width=2)
        writer.write(ids.tobytes())
        writer.close()
    return folder


def script(name: str, *args: object, **settings: object) -> str:
    """Runs one of the project's commands as a user does, and returns its stderr."""
    flags = [f"--{key}={value}" for key, value in settings.items()]
    command = [sys.executable, str(ROOT / name), *map(str, args), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stderr


def peak_megabytes(code: str) -> float:
    """The largest resident size of a process that runs this code, as Linux reports it."""
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [sys.executable, "-c", f"{report}\n{code}"]
    status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def last_line(folder: Path) -> dict:
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
