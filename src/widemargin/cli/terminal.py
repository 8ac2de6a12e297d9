"""The commands' output: results on stdout, and progress, warnings and errors on stderr."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from widemargin.cli.pipes import discard_unread_output
from widemargin.tables.errors import escape_control_characters

# As shells report these signals.
EXIT_SIGINT = 130
EXIT_SIGPIPE = 141


@contextmanager
def exit_on_broken_pipe() -> Iterator[None]:
    """Exit with no message if the reader of stdout or stderr has closed its pipe."""
    try:
        yield
    except BrokenPipeError:
        discard_unread_output()
        sys.exit(EXIT_SIGPIPE)


@contextmanager
def report_errors_briefly() -> Iterator[None]:
    """Print each warning as one line, and an input error as one line with exit code 1."""
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        with exit_on_broken_pipe(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(f"Warning: {message}")
            yield
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(EXIT_SIGINT)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        raise click.ClickException(escape_control_characters(message)) from error
    except MemoryError as error:
        raise click.ClickException("There is not enough memory. Try fewer rows.") from error
    except (ValueError, ImportError) as error:
        raise click.ClickException(escape_control_characters(str(error))) from error


def print_message(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False, default=str))


@contextmanager
def open_progress_bar(enabled: bool = True) -> Iterator[Callable[[str, float], None]]:
    """Yield a callback of the stage and the fraction done. Only a terminal shows the bar."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda stage, fraction: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), "{task.description}", progress.BarColumn()
    with progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=Console(stderr=True, markup=False),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=fraction)
