"""Where a run happens: the device, the precision and the other ranks."""

import ctypes
import os
import platform
import random
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from config import Config
from system import card
from system.errors import UserError

# Ctrl-C, a closed terminal, and what SLURM, LSF, PBS and Grid Engine send before they kill.
STOP_SIGNALS = [signal.Signals[f"SIG{x}"] for x in ("INT", "TERM", "HUP", "USR1", "USR2", "XCPU")]
LAUNCHER = os.getppid() if dist.is_torchelastic_launched() else None


class Stopped(SystemExit):
    """By a signal, and saved. torchrun would take any status but 0 for a crash, and restart."""

    def __init__(self, number: int) -> None:
        super().__init__(0 if dist.is_torchelastic_launched() else 128 + number)


class Machine:
    last_group: object = None

    def __init__(self, cfg: Config) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.device = pick_device(cfg.device, self.world_size)
        self.is_cuda = self.device.type == "cuda"
        self.has_flash, self.peak_flops = False, None
        if self.is_cuda:
            card.require_usable(self.device)
            torch.cuda.set_device(self.device)
            self.has_flash = torch.cuda.get_device_capability() >= (8, 0)
            self.peak_flops = card.peak_flops()
        elif platform.libc_ver()[0] == "glibc":
            keep_freed_memory()
        auto = "bfloat16" if self.has_flash else "float16" if self.is_cuda else "float32"
        self.dtype_name = auto if cfg.dtype == "auto" else cfg.dtype
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        # Triton, which the compiler needs, has no kernels for cards before Volta.
        compiles = self.is_cuda and torch.cuda.get_device_capability() >= (7, 0)
        self.compile = compiles if cfg.compile is None else cfg.compile
        self.signal = 0  # the last that this rank has caught
        self.stop_signal = 0  # the one that all ranks have agreed to stop for

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.is_cuda else self.device.type
        mode = "compiled" if self.compile else "eager"
        return f"{self.world_size} x {name}, {self.dtype_name}, {mode}"

    def autocast(self) -> AbstractContextManager:
        return autocast(self.device, self.dtype)

    def catch_signals(self) -> None:
        """From now on, these signals ask the training loop to stop."""
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # by nohup
                signal.signal(number, lambda number, _: setattr(self, "signal", number))

    def agree(self, wish: bool = False) -> bool:
        """Whether any rank has this wish. It also passes a signal on, so all stop at one step."""
        if LAUNCHER not in (None, os.getppid()):  # a signal that torchrun does not pass on
            self.signal = self.signal or signal.SIGHUP
        self.stop_signal, agreed = self.highest(self.signal, wish)
        return bool(agreed)

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds a tensor up over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def highest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks. It travels by gloo, and so waits for no GPU."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.world_size > 1:
            backend = "cpu:gloo,cuda:nccl" if self.is_cuda else "gloo"
            store = fresh_store(self.rank)
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.world_size
            )
        yield
        if self.world_size > 1:
            # Held until the next run ends. Freed at once by DDP, with the GIL held, it could wait
            # for ever for a gloo thread that needs the GIL to let go of its last tensor.
            Machine.last_group = dist.group.WORLD
            dist.barrier()
            dist.destroy_process_group()


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    if dtype == torch.float32:
        return nullcontext()
    # The cache of cast weights saves nothing within one pass, and a CUDA graph cannot hold it.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def seed_everything(*numbers: int) -> None:
    """Seeds torch, numpy and Python, for whatever randomness the model has or is given by hand."""
    seed = numbers[0] if len(numbers) == 1 else hash(numbers)
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def pick_device(name: str, world_size: int) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = "cuda" if counts["cuda"] else "mps" if counts["mps"] and world_size == 1 else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if not index.isdigit() or int(index) >= counts.get(kind, 0):
        raise UserError(
            f"device={name}: there is no {kind}:{index} here, among {counts['cuda']} CUDA GPUs; "
            "use --device=auto, and no more processes than GPUs"
        )
    return torch.device(kind, int(index))


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and each step would fault their pages in again."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def fresh_store(rank: int) -> dist.Store:
    """A part of torchrun's store that no earlier process has written its address to.

    The store outlives its workers, both on a restart and from one arm of a comparison to the next.
    Rank 0 names a new part, and each other rank waits for a name that it has not used before.
    """
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(days=1)))
    if rank == 0:
        store.set("nanomask", uuid.uuid4().hex)
    while store.add(f"{(name := store.get('nanomask').decode())}/{rank}", 1) > 1:
        time.sleep(0.05)
    return dist.PrefixStore(name, store)


def require_memory(needed: float, device: torch.device, what: str) -> None:
    """`needed` is a lower bound in bytes, so that nothing is refused that could run."""
    there = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device.type == "cuda":
        there = torch.cuda.get_device_properties(device).total_memory
    if needed > there:
        raise UserError(
            f"{what} needs over {needed / 1e9:,.0f} GB, and {device} has {there / 1e9:.0f}"
        )


def require_room(cfg: Config, machine: Machine, vocab_size: int) -> None:
    """Refuses an impossible size before anything of that size is made."""
    inner = (cfg.n_head + cfg.kv_heads) * cfg.head_dim + cfg.mlp_dim
    weights = cfg.n_embd * (vocab_size + 2 * cfg.n_layer * inner)
    keys = "n_layer", "n_embd", "n_head", "head_size", "mlp_width"
    model = ", ".join(f"{key}={getattr(cfg, key)}" for key in keys if getattr(cfg, key))
    each = 4 if cfg.eval_only else 8 + 4 / machine.world_size  # with its gradient and momentum
    require_memory(each * weights, machine.device, f"a model of {model}")
    rows = min(cfg.micro_batch_size, -(-cfg.global_batch_size // machine.world_size))
    scores = cfg.n_head * cfg.block_size if cfg.attention == "dense" else 0
    kept = (1 if cfg.eval_only else cfg.n_layer) * (2 * cfg.n_embd + 2 * inner + scores)
    what = f"block_size={cfg.block_size} at micro_batch_size={rows}, with {model},"
    require_memory(rows * cfg.block_size * kept * machine.dtype.itemsize, machine.device, what)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to the device without making the host wait for it."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def naming_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"out of memory: {advice}") from None
