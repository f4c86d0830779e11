import json
import random
import signal

import pytest
import torch

import masks
from data.cache import say_once
from system.machine import STOP_SIGNALS


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANOMASK_CACHE", str(tmp_path_factory.mktemp("cache")))
        # One thread here and in child processes, so that their results agree to the bit.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A folder, a seed, masks and signal handlers of its own for each test."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    say_once.cache_clear()
    rules = dict(masks.MASKS)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    masks.MASKS.clear()
    masks.MASKS.update(rules)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a run of a fraction of a second, whose epoch is about 15 steps."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("text") / "words.jsonl"
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "né"]
    texts = [" ".join(rng.choices(words, k=rng.choice([2, 4, 7, 20]))) for _ in range(120)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    model = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 48, "window": 5}
    run = {"global_batch_size": 5, "max_iters": 6, "eval_interval": 3, "log_interval": 1}
    return {"data": str(path), "device": "cpu"} | model | run
