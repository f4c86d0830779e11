"""Mistakes that the user can mend: one line on stderr and a non-zero exit, with no traceback."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the setting or file, the value, and the way out."""


def say(text: str) -> None:
    """On stderr, and once however many ranks there are."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Around a whole command."""
    gc.freeze()  # the collector need not go through torch's modules again, now or at the exit
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()
