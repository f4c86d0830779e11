"""The installed command: `nanomask train ...` runs train.py, and so on."""

import runpy
import sys
from pathlib import Path

COMMANDS = {name: name for name in ("train", "sample", "compare", "masks", "export")}
COMMANDS |= {"prepare": "data.prepare", "draw": "tools.draw", "harness": "tools.harness"}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in COMMANDS:
        print(f"usage: nanomask {'|'.join(COMMANDS)} [--help]")
        sys.exit(0 if command in ("-h", "--help") else 2)
    # The scripts import each other by bare names, which stay out of site-packages.
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    sys.modules.pop("nanomask", None)  # to them that is nanomask.py
    sys.argv = [f"nanomask {command}", *sys.argv[2:]]
    runpy.run_module(COMMANDS[command], run_name="__main__")


if __name__ == "__main__":
    main()
