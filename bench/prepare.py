"""Measure data preparation: its rate against tiktoken alone, its memory, and opening shards."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np

from config import Config
from data import encoding, shards, stdlib
from data.prepare import load
from data.tokenizer import Tokenizer

DOCUMENT_CHARS = 4000  # about a web page
# Runs in a process of its own, whose peak memory is then that of this one job.
MEASURE = """
import json, re, resource, sys, time
import numpy as np
from config import Config
from data.prepare import load
from data.tokenizer import Tokenizer

start = time.perf_counter()
corpus = load(Config(data=sys.argv[1]), Tokenizer(sys.argv[2])).train
seconds = time.perf_counter() - start
firsts = np.random.default_rng(0).integers(corpus.bounds[-1] - 512, size=(200, 16, 1))
start = time.perf_counter()
taken = sum(corpus.take(first + np.arange(512)).size for first in firsts)
rate = taken / (time.perf_counter() - start)
if sys.platform == "linux":  # where ru_maxrss would include the parent's
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([seconds, peak / 1e6, rate]))
"""


def measure(path: Path, tokenizer: str) -> list[float]:
    """Seconds to load, peak MB, and tokens a second from `take`."""
    command = [sys.executable, "-c", MEASURE, str(path), tokenizer]
    root = Path(__file__).resolve().parents[1]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=root).stdout)


def write_corpus(path: Path, text: str, size: int) -> None:
    """Numbered slices of the text, so that no two documents are equal."""
    with path.open("w", encoding="utf-8") as file:
        written = 0
        for number, at in enumerate(cycle(range(0, len(text), DOCUMENT_CHARS))):
            document = f"{number} {text[at : at + DOCUMENT_CHARS]}\n"
            written += file.write(
                json.dumps({"text": document}) + "\n" if path.suffix == ".jsonl" else document
            )
            if written >= size:
                return


def rate(folder: Path, text: str, size: int, repeats: int) -> None:
    path, tokenizer = folder / "rate.jsonl", Tokenizer("gpt2")
    write_corpus(path, text, size)
    documents = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    batches = [documents[at : at + 64] for at in range(0, len(documents), 64)]
    encode = tokenizer._tiktoken.encode_to_numpy  # tiktoken's quickest call: it builds no lists

    def count(batch: list[str]) -> int:
        return sum(len(encode(document, disallowed_special=())) for document in batch)

    alone, ours = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        with ThreadPoolExecutor(encoding.CORES) as pool:
            tokens = sum(pool.map(count, batches))
        middle = time.perf_counter()
        load(Config(data=str(path)), tokenizer)
        alone.append(tokens / (middle - start))
        ours.append(tokens / (time.perf_counter() - middle))
        shutil.rmtree(folder / "cache")
    ratios = np.divide(ours, alone)
    print(
        f"rate on {encoding.CORES} cores, {size / 1e6:g} MB: tiktoken on text in memory "
        f"{statistics.median(alone) / 1e6:.2f}M tokens/s, file to indexed shards "
        f"{statistics.median(ours) / 1e6:.2f}M: {np.median(ratios):.0%} "
        f"({ratios.min():.0%} to {ratios.max():.0%} over {repeats} pairs)"
    )


def memory(folder: Path, text: str, sizes: list[int], tokenizer: str) -> None:
    for name in ("documents.jsonl", "one_document.txt"):
        for size in sizes:
            write_corpus(folder / name, text, size)
            seconds, peak, _ = measure(folder / name, tokenizer)
            print(f"memory, {name}, {tokenizer}, {size / 1e6:g} MB: {peak:.0f} MB, {seconds:.1f} s")
            (folder / name).unlink()
            shutil.rmtree(folder / "cache")


def opening(folder: Path, tokens: int) -> None:
    rng = np.random.default_rng(0)
    block = rng.integers(50256, size=1_000_000, dtype=np.uint16)
    block[rng.random(len(block)) < 1 / 700] = 50256
    (folder / "shards").mkdir()
    for side, blocks in (("train", tokens // len(block)), ("val", 1)):
        writer = shards.Writer(folder / "shards", side, width=2)
        for _ in range(blocks):
            writer.write(block.tobytes())
        writer.close()
    for which in ("first", "second"):
        seconds, peak, taken = measure(folder / "shards", "gpt2")
        print(
            f"opening {tokens / 1e6:g}M tokens, {which} time: {seconds:.3f} s, {peak:.0f} MB; "
            f"random runs of 512 are read at {taken / 1e6:.0f}M tokens/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8 text to repeat; by default Python code")
    parser.add_argument("--toy", action="store_true", help="a hundredth of the sizes")
    parser.add_argument("--only", choices=["rate", "memory", "opening"])
    parser.add_argument("--tokenizer", default="gpt2", help="for the memory runs")
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else "".join(f for f, _ in stdlib.functions())
    unit = 1_000_000 if args.toy else 100_000_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["NANOMASK_CACHE"] = str(folder / "cache")
        if args.only in (None, "rate"):
            rate(folder, text, unit // 2, repeats=5)
        if args.only in (None, "memory"):
            memory(folder, text, [unit, 10 * unit], args.tokenizer)
        if args.only in (None, "opening"):
            opening(folder, 10 * unit)


if __name__ == "__main__":
    main()
