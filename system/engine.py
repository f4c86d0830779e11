"""Joins a model to torch's engine: one optimiser over all groups, sharded, and its saved state."""

from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from system.errors import UserError

NUMBER = "#"  # ends the name of a saved value that the optimiser keeps as a Python number


class ByGroup(Optimizer):
    """Steps each group with the class that it names, so that a GradScaler skips all or none."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self.members: dict[int, Optimizer] = {}
        for i, group in enumerate(self.param_groups):
            arguments = {k: v for k, v in group.items() if k not in ("optimizer", "peak_lr")}
            if arguments.pop("params"):
                self.members[i] = member = group["optimizer"](group["params"], **arguments)
                group |= member.param_groups[0]  # with the class's own defaults
                self.state |= member.state

    def step(self, closure: Any = None) -> Any:
        for i, member in self.members.items():
            member.param_groups, member.state = [self.param_groups[i]], self.state
            member.step()


def make_optimizer(groups: list[dict[str, Any]]) -> Optimizer:
    """With several ranks, each keeps the state of a share of the weights, and updates those."""
    groups = [group | {"peak_lr": group["lr"]} for group in groups if group["params"]]
    if not dist.is_initialized():
        return ByGroup(groups)
    from torch.distributed.optim import ZeroRedundancyOptimizer  # a slow import

    return ZeroRedundancyOptimizer(groups, ByGroup, parameters_as_bucket_view=True)  # type: ignore


def parallel(model: nn.Module) -> nn.Module:
    """The model, with its gradients averaged over the ranks during the backward pass."""
    if not dist.is_initialized():
        return model
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def communicating(model: nn.Module, now: bool) -> AbstractContextManager:
    """Around a forward and a backward pass: unless `now`, gradients only add up on this rank."""
    return nullcontext() if now or not dist.is_initialized() else model.no_sync()  # type: ignore


def own_part(model: nn.Module, optimizer: Optimizer) -> tuple[Optimizer, dict[str, Tensor]]:
    """This rank's optimiser, and its weights in its order, named as in `head.AdamW`."""
    own, names = getattr(optimizer, "optim", optimizer), {p: n for n, p in model.named_parameters()}
    return own, {
        f"{names[p]}.{g['optimizer'].__name__}": p for g in own.param_groups for p in g["params"]
    }


def saved_state(model: nn.Module, optimizer: Optimizer, scaler: GradScaler) -> dict[str, Tensor]:
    """All ranks call this, and rank 0 gets the whole state, named by weight and not by rank."""
    own, weights = own_part(model, optimizer)
    values = {f"{name}.{k}": v for name, p in weights.items() for k, v in own.state[p].items()}
    values |= {f"scaler.{key}": value for key, value in scaler.state_dict().items()}
    state = {}
    for key, value in values.items():
        if isinstance(value, Tensor):
            state[key] = value.cpu()
        elif isinstance(value, int | float):
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            state[key + NUMBER] = torch.tensor(value, dtype=dtype)
        elif value is not None:
            raise UserError(f"the optimiser's {key} cannot be saved: make it a tensor or a number")
    if dist.is_initialized():
        parts: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object(state, parts)
        state = {key: value for part in parts or () for key, value in part.items()}
    return state


def restore_state(
    model: nn.Module, optimizer: Optimizer, scaler: GradScaler, state: dict[str, Tensor]
) -> None:
    by_owner: dict[str, dict[str, Any]] = {}
    for name, value in state.items():
        owner, _, key = name.removesuffix(NUMBER).rpartition(".")
        by_owner.setdefault(owner, {})[key] = value.item() if name.endswith(NUMBER) else value
    own, weights = own_part(model, optimizer)
    mine = {i: by_owner[name] for i, name in enumerate(weights) if name in by_owner}
    own.load_state_dict(own.state_dict() | {"state": deepcopy(mine)})  # not views of the file
    if scaler.is_enabled():
        scaler.load_state_dict(scaler.state_dict() | by_owner.get("scaler", {}))
