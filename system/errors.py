"""Mistakes that the user can mend: one line on stderr and a non-zero exit, with no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the setting or file, the value, and the way out."""


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)
