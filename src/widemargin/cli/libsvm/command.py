"""Argument parsing, error messages and exit codes that the three commands have in common.

No standard parser accepts LIBSVM's syntax: `-w-1 5` embeds a class label in the flag, and
`-gamma 2` is identified by its first letter.
"""

import sys
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from widemargin.cli.pipes import discard_unread_output


class UsageError(Exception):
    """Malformed arguments. The usage text is printed after the message."""


class Flag(NamedTuple):
    """One option on the command line."""

    letter: str
    suffix: str  # the characters after the letter, such as the class label in -w1
    values: list[str]

    def parse_numbers(self) -> list[float]:
        return [parse_number(value, f"-{self.letter}") for value in self.values]


def parse_number(text: str, name: str) -> float:
    """Return `text` as a finite float, or raise a ValueError that refers to it as `name`."""
    with suppress(ValueError):
        if isfinite(value := float(text)):
            return value
    raise ValueError(f"{name} needs a finite number, and got {text!r}.")


def split_arguments(
    arguments: Sequence[str], arities: Mapping[str, int], file_counts: Container[int]
) -> tuple[list[Flag], list[str]]:
    """Split `arguments` into the leading flags and the file names.

    `arities` maps each flag's letter to its number of values, and `file_counts` holds the valid
    numbers of file names.
    """
    flags = []
    remaining = list(arguments)
    while remaining and remaining[0].startswith("-"):
        token = remaining.pop(0)
        if (letter := token[1:2]) not in arities:
            raise UsageError(f"Unknown option: -{letter}")
        if len(remaining) < arities[letter]:
            raise UsageError(f"{token} needs a value.")
        flags.append(Flag(letter, token[2:], [remaining.pop(0) for _ in range(arities[letter])]))
    if misplaced := [token for token in remaining if token.startswith("-")]:
        raise UsageError(f"Options come before the file names, and {misplaced[0]} does not.")
    if len(remaining) not in file_counts:
        raise UsageError(f"Got {len(remaining)} file names." if arguments else "")
    return flags, remaining


def check_output_path(output_file: str, *input_files: str) -> None:
    """Raise a ValueError if `output_file` is one of `input_files`."""
    if (path := Path(output_file)).is_file() and any(map(path.samefile, input_files)):
        raise ValueError(f"{path} is an input, and would be overwritten. Choose another name.")


def run_command(
    command: Callable[[Sequence[str]], None], usage: str, arguments: Sequence[str] | None
) -> int:
    """Run `command` on `arguments` (default: `sys.argv`) and return the exit code.

    Invalid input gives exit code 1 and a message on stderr, without a traceback.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--help" in arguments:
        print(usage)
        return 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_warning(message)
            command(arguments)
            sys.stdout.flush()
            return 0
    except UsageError as error:
        _print_error(error)
        print(usage)
    except BrokenPipeError:
        discard_unread_output()
    except OSError as error:
        path = error.filename
        _print_error(f"can't open file {path}: {error.strerror}" if path else error)
    except MemoryError:
        _print_error("ERROR: can't allocate enough memory")
    except ValueError as error:
        _print_error(error if str(error).startswith("Wrong input") else f"ERROR: {error}")
    except KeyboardInterrupt:
        return 130
    return 1


def print_warning(message: object) -> None:
    _print_error(f"WARNING: {message}")


def _print_error(message: object) -> None:
    if str(message):
        print(message, file=sys.stderr)
