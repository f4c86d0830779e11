"""`python SCRIPT ...` without the seconds that importing torch takes. The project loads afresh."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path


@cache
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-B", __file__], text=True, bufsize=1, **pipes)


def run(argv):
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([argv, os.getcwd(), dict(os.environ), folder]), file=server().stdin)
        code = int(server().stdout.readline())
        return subprocess.CompletedProcess(argv, code, *(Path(folder, n).read_text() for n in "12"))


def become(argv, cwd, environment, folder):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number in (1, 2):
        os.dup2(os.open(Path(folder, str(number)), os.O_WRONLY | os.O_CREAT), number)
    sys.argv, sys.path[0] = argv, str(Path(argv[0]).resolve().parent)
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit:
        raise
    except BaseException:
        sys.exit(traceback.format_exc())


if __name__ == "__main__":
    import gc

    import torch._dynamo  # noqa: F401

    gc.freeze()
    while request := sys.stdin.readline():
        if not (child := os.fork()):
            become(*json.loads(request))
            break
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
