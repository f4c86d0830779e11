"""The installed package. `nanomask.load` and the rest are in nanomask.py.

Our modules import each other by bare names, such as `model` and `data`, which your project may
use too. So they are imported with yours set aside, and then leave those names free again.
"""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .nanomask import Model, UserError, load, mask
    from .tools.harness import Harness

__all__ = ["Harness", "Model", "UserError", "load", "mask"]
HOME = Path(__file__).resolve().parent
NAMES = {path.stem for path in HOME.glob("[a-z]*.py")}
NAMES |= {path.parent.name for path in HOME.glob("*/__init__.py")}
ours: dict[str, ModuleType] = {}


def set_aside() -> dict[str, ModuleType]:
    return {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in NAMES
    }


def __dir__() -> list[str]:
    return __all__


@cache
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"nanomask has no {name}, only {', '.join(__all__)}")
    yours = set_aside()
    sys.modules.update(ours)
    sys.path.insert(0, str(HOME))
    try:
        return getattr(import_module("tools.harness" if name == "Harness" else "nanomask"), name)
    finally:
        sys.path.remove(str(HOME))
        ours.update(set_aside())
        sys.modules.update(yours)
