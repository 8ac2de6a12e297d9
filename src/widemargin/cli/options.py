"""The arguments and options that several commands share."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import click

table_argument = click.argument("table", type=click.Path(allow_dash=True))
model_argument = click.argument("model", type=click.Path(dir_okay=False))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
report_option = click.option(
    "--report", metavar="FILE", type=click.Path(dir_okay=False), help="Write an HTML report."
)


def _combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _parse_kinds(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> Any:
    if any("=" not in pair for pair in pairs):
        raise click.BadParameter("write it as NAME=KIND, such as zip=category.")
    return dict(pair.rsplit("=", 1) for pair in pairs)


training_options = _combine_options(
    click.option(
        "-t",
        "--target",
        metavar="COLUMN",
        help="The column to predict: a name, a number from 1, or 'last'. LIBSVM files need none.",
    ),
    click.option(
        "--task",
        type=click.Choice(["classification", "regression"]),
        help="Predict a label or a number.  [default: from the target]",
    ),
    click.option("--drop", metavar="COLUMN", multiple=True, help="Leave a column out. Repeatable."),
    click.option(
        "--kind",
        "kinds",
        metavar="COLUMN=KIND",
        multiple=True,
        callback=_parse_kinds,
        help="Use a column as a number, category, boolean, date or text. Repeatable.",
    ),
    click.option(
        "--kernel",
        type=click.Choice(["learned", "rbf", "laplacian", "linear"]),
        help="[default: learned, or rbf or linear where that validates better]",
    ),
    click.option("--balance", is_flag=True, help="Make rare classes count as much as common ones."),
    click.option(
        "--seed",
        type=click.IntRange(0),
        metavar="N",
        default=0,
        help="Chooses the held-out rows and the folds.  [default: 0]",
    ),
)

reading_options = _combine_options(
    click.option(
        "--missing",
        metavar="[COLUMN=]TEXT",
        multiple=True,
        help="A value that means missing, in one column or in all. Repeatable.",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether the columns have names.  [default: from the file, as are those below]",
    ),
    click.option("--separator", metavar="CHAR", help="What separates cells, such as ';' or tab."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option(
        "--dates", type=click.Choice(["day-first", "month-first"]), help="How to read 01/02/2024."
    ),
    click.option("--encoding", metavar="NAME", help="The text's encoding, such as cp1251."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
)


def check_outputs(outputs: list[str | None], inputs: list[str]) -> None:
    """Refuse, before any work, an output that cannot be written or would overwrite an input.

    The input "-" is stdin. It and stdout may be redirected to files.
    """
    protected_paths = [Path(name) for name in inputs if name != "-"]
    for path in protected_paths:
        if _is_redirected_to(sys.stdout, path):
            raise click.UsageError(f"{str(path)!r} is both an input and stdout. Write elsewhere.")
    for path in map(Path, filter(None, outputs)):
        if not path.parent.is_dir():
            raise click.UsageError(f"There is no directory {str(path.parent)!r} to write into.")
        is_stdin = "-" in inputs and _is_redirected_to(sys.stdin, path)
        if is_stdin or any(_would_overwrite(path, other) for other in protected_paths):
            raise click.UsageError(f"{str(path)!r} would be overwritten. Choose another name.")
        protected_paths.append(path)


def _is_redirected_to(stream: IO[str], path: Path) -> bool:
    with suppress(OSError, AttributeError):  # The stream may be closed or have no descriptor.
        return path.is_file() and os.path.samestat(os.fstat(stream.fileno()), path.stat())
    return False


def _would_overwrite(path: Path, other: Path) -> bool:
    if other.is_dir():
        return path.exists() and path.resolve().is_relative_to(other.resolve())
    if path.exists() and other.exists():
        return path.is_file() and path.samefile(other)
    return path.resolve() == other.resolve()
