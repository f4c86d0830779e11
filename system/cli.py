"""YAML files and flags, read into settings. Imports no torch, so that --help answers at once."""

import argparse
import difflib
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

import yaml

from config import Config, keys
from system.errors import UserError

HOME = Path(__file__).resolve().parents[1]
TRAIN_KEYS = keys("data", "mask", "model", "train", "run")
SAMPLE_KEYS = [*keys("sample", "mask"), "init_from", "seed", "device", "dtype"]
PATHS = ("data", "val_data", "init_from", "out_dir", "prompt_file")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(text)
    return BOOLEANS[text.lower()]


def integer(text: str) -> int:
    """Also reads 1e9, as token counts are usually written."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


class Parser(argparse.ArgumentParser):
    """`[CONFIG.yaml ...] [--key=value ...]` for the given keys of Config."""

    def __init__(self, doc: str | None, accepted: Collection[str]) -> None:
        super().__init__(
            usage="%(prog)s [CONFIG.yaml ...] [--key=value ...]",
            description=doc,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.accepted = accepted
        groups: dict[str, Any] = {}
        for f in (f for f in fields(Config) if f.name in accepted):
            how: dict[str, Any] = {"type": integer if f.type is int else f.type, "metavar": "X"}
            if f.type in (bool, bool | None):
                how = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
            elif get_args(f.type):
                how = {"type": str.lower, "choices": get_args(f.type)}
            default = "" if f.default in ("", None) else f" (default: {f.default})"
            name = f.metadata["group"]
            groups[name] = groups.get(name) or self.add_argument_group(name)
            groups[name].add_argument(f"--{f.name}", help=f.metadata["help"] + default, **how)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read(self, argv: Sequence[str] | None = None) -> tuple[dict[str, Any], list[str]]:
        """The settings that were given, later ones winning, and the other arguments."""
        flags: list[str] = []
        for arg in sys.argv[1:] if argv is None else argv:
            is_value = flags[-1:] in (["--arms"], ["--prompt"], ["--prompt_file"], ["--data"])
            flags += self.flags_in(find_config(arg)) if is_config(arg) and not is_value else [arg]
        given, rest = self.parse_known_args(flags)
        for arg in rest:
            if arg.startswith("-"):
                self.unknown(arg.lstrip("-").partition("=")[0])
        # A shell leaves the ~ in --key=~/path alone.
        return {k: os.path.expanduser(v) if k in PATHS else v for k, v in vars(given).items()}, rest

    def settings(self, argv: Sequence[str] | None = None) -> dict[str, Any]:
        given, rest = self.read(argv)
        if rest:
            self.error(f"{rest[0]!r} is neither a .yaml file nor a --key=value")
        return given

    def flags_in(self, path: Path) -> list[str]:
        """A file's settings as flags, so that `3e-4`, `no` and `007` are read by the key's type."""
        try:
            root = yaml.compose(path.read_bytes())
        except yaml.YAMLError as error:
            self.error(f"{path} is not YAML in UTF-8: {error}")
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode) or any(
            n.id != "scalar" for pair in root.value for n in pair
        ):
            self.error(f"{path} must be flat, with one `key: value` on each line")
        flags = {}
        for key_node, value in root.value:
            key, where = key_node.value.lower(), f"{path}, line {key_node.start_mark.line + 1}: "
            if key not in Config.__dataclass_fields__:
                self.unknown(key, where)
            if key in flags:
                self.error(f"{where}{key} is set twice; keep one")
            if key in self.accepted and not value.tag.endswith(":null"):
                flags[key] = f"--{key}={value.value}"
        return list(flags.values())

    def unknown(self, key: str, where: str = "") -> NoReturn:
        near = difflib.get_close_matches(key.lower(), self.accepted, n=2)
        hint = f"did you mean {' or '.join(near)}?" if near else "--help lists them"
        self.error(f"{where}{self.prog} has no setting {key!r}; {hint}")


def is_config(arg: str) -> bool:
    return arg.lower().endswith((".yaml", ".yml")) and not arg.startswith("--")


def find_config(name: str) -> Path:
    """A file of the user's, or else a shipped one, which is then reachable from any folder."""
    for path in (Path(name), HOME / name, HOME / "configs" / name):
        if path.is_file():
            return path
    raise UserError(f"no config file {name}; the shipped ones are in {HOME / 'configs'}")
