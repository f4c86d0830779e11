"""YAML files and flags, read into settings."""

import argparse
import difflib
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

from config import EXPERIMENT, SETTINGS, Setting, keys
from system.errors import UserError
from system.source import HOME
from system.values import written

TRAIN_KEYS = keys("data", *EXPERIMENT, "run")
SAMPLE_KEYS = keys("sample", "mask", "yours")
SAMPLE_KEYS += ["init_from", "tokenizer", "block_size", "allow_edits", "seed", "device", "dtype"]
PATHS = ("data", "val_data", "init_from", "out_dir", "prompt_file", "tokenizer")


def every_setting() -> dict[str, Setting]:
    """With those that the rules declare, which takes importing torch."""
    from attention.rule import all_settings

    return all_settings()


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
        self.known = known = every_setting() if "mask" in accepted else SETTINGS
        self.accepted = [key for key in known if key in accepted or key not in SETTINGS]
        groups: dict[str, Any] = {}
        for s in (known[key] for key in self.accepted):
            how: dict[str, Any] = {"type": s.read, "metavar": "X"}
            if s.type in (bool, bool | None):
                how |= {"nargs": "?", "const": True, "metavar": "BOOL"}
            elif get_origin(s.type) is Literal:
                how["metavar"] = "{" + written(get_args(s.type)) + "}"
            default = "" if s.default in ("", None) else f" (default: {written(s.default)})"
            if s.group not in groups:
                groups[s.group] = self.add_argument_group(s.group)
            text = (s.help + default).replace("%", "%%")
            groups[s.group].add_argument(f"--{s.name}", help=text, **how)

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
        flat = f"{path} must be flat, with one `key: value` on each line"
        if not isinstance(root, yaml.MappingNode):
            self.error(flat)
        flags = {}
        for key_node, value in root.value:
            items = value.value if value.id == "sequence" else [value]
            if any(node.id != "scalar" for node in (key_node, *items)):
                self.error(flat)
            key = key_node.value if key_node.value in self.known else key_node.value.lower()
            where = f"{path}, line {key_node.start_mark.line + 1}: "
            if key not in SETTINGS and key not in every_setting():
                self.unknown(key, where)
            if key in flags:
                self.error(f"{where}{key} is set twice; keep one")
            unset = value.tag.endswith(":null")
            if key in self.accepted and (not unset or NoneType in get_args(self.known[key].type)):
                flags[key] = f"--{key}={'none' if unset else ','.join(n.value for n in items)}"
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
