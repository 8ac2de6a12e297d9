"""Handling of a pipe that its reader has closed."""

import os
import sys


def discard_unread_output() -> None:
    """Redirect broken streams to the null device, or their flush at exit would fail again."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
