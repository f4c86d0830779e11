"""Mistakes that the user can mend: one line on stderr and a non-zero exit, with no traceback."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class UserError(Exception):
    """The message names the setting or file, the value, and the way out."""


def say(text: str) -> None:
    """On stderr, and once however many ranks there are."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # the terminal has hung up, and the run is yet to be saved
            print(text, file=sys.stderr, flush=True)


def before_slow_imports() -> None:
    """Until `one_line_errors`, Ctrl-C shows no traceback, and the collector takes no time."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Around a whole command."""
    gc.freeze()  # the collector need not go through torch's modules again, now or at the exit
    gc.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except MemoryError:
        sys.exit("error: out of memory; lower the sizes")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()
