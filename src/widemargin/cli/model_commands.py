"""The commands for a saved model: `predict`, `evaluate`, `explain`, `inspect`, `export`."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import click

from widemargin.cli import options
from widemargin.cli.terminal import open_progress_bar, print_json, print_message

FORMATS_BY_SUFFIX = {".onnx": "onnx", ".model": "libsvm", ".libsvm": "libsvm"}


def _load_model(path: str) -> Any:
    from widemargin.tables.adapters import open_model

    return open_model(path)


@click.command()
@options.model_argument
@options.table_argument
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(dir_okay=False), help="[default: stdout]"
)
@click.option("--proba", is_flag=True, help="Add each label's probability.")
@click.option(
    "--threshold",
    metavar="P",
    type=click.FloatRange(0, 1),
    help="Of two classes, predict the rarer one wherever its probability is at least P.",
)
@click.option(
    "--interval",
    metavar="COVERAGE",
    type=float,
    help="Add bounds that contain this fraction of a regression's true values, such as 0.9.",
)
@click.option("--keep", metavar="COLUMN", multiple=True, help="Copy a column through. Repeatable.")
@options.json_option
@options.reading_options
def predict(
    model: str,
    table: str,
    output: str | None,
    proba: bool,
    threshold: float | None,
    interval: float | None,
    keep: tuple[str, ...],
    as_json: bool,
    **read_options: Any,
) -> None:
    """Write a prediction for each row of a table, as CSV.

    Columns match by name, in any order, and others are ignored. MODEL may also be a saved
    estimator or a LIBSVM model file.

    \b
    widemargin predict churn.svm new.csv --proba --keep id -o scores.csv
    """
    output = None if output == "-" else output
    options.check_outputs([output], [model, table])
    with open_progress_bar(bool(output) or not sys.stdout.isatty()) as progress:
        loaded = _load_model(model)
        from widemargin.tables.output import predict_columns, write_csv, write_json

        batches = loaded.read_batches(table, progress, **read_options)
        with _open_text_output(output) as file:
            write = write_json if as_json else write_csv
            write(predict_columns(loaded, batches, proba, keep, interval, threshold), file)


@contextmanager
def _open_text_output(path: str | None) -> Iterator[IO[str]]:
    """Open `path` or stdout as UTF-8 in any locale, so that both get the same bytes."""
    from widemargin.formats.files import open_atomic

    with ExitStack() as stack:
        binary = stack.enter_context(open_atomic(path)) if path else sys.stdout.buffer
        text = io.TextIOWrapper(binary, "utf-8", "backslashreplace", newline="")
        stack.callback(text.detach)
        yield text


@click.command()
@options.model_argument
@options.table_argument
@click.option(
    "-t", "--target", metavar="COLUMN", help="The true values.  [default: as in training]"
)
@options.json_option
@options.reading_options
def evaluate(model: str, table: str, as_json: bool, **settings: Any) -> None:
    """Score a model on a table whose target is known.

    Use rows that the model has not seen: on its training file the scores will be too good.

    \b
    widemargin evaluate churn.svm last_month.csv
    """
    with open_progress_bar() as progress:
        scores = _load_model(model).evaluate(table, progress=progress, **settings)
    from widemargin.tables.report.sections import build_score_sections, format_sections

    print_json(scores) if as_json else print(format_sections(build_score_sections(scores)))


@click.command()
@options.model_argument
@options.table_argument
@click.option(
    "--row",
    "rows",
    metavar="N",
    type=int,
    multiple=True,
    help="A row, as a spreadsheet numbers it. Repeatable.  [default: the first three]",
)
@click.option(
    "--top", metavar="N", type=click.IntRange(1), default=5, help="Columns to list.  [default: 5]"
)
@options.json_option
@options.reading_options
def explain(model: str, table: str, rows: tuple[int, ...], as_json: bool, **settings: Any) -> None:
    """Show which columns and training rows drive a prediction.

    \b
    widemargin explain churn.svm new.csv --row 17
    """
    items = _load_model(model).explain(table, rows or None, **settings)
    from widemargin.tables.report.sections import build_explanation_section, format_sections

    print_json(items) if as_json else print(format_sections(map(build_explanation_section, items)))


@click.command()
@options.model_argument
@options.report_option
@options.json_option
def inspect(model: str, report: str | None, as_json: bool) -> None:
    """Show a saved model's columns, settings and scores.

    \b
    widemargin inspect churn.svm --report churn.html
    """
    options.check_outputs([report], [model])
    loaded = _load_model(model)
    if report:
        loaded.report(report)
    print_json(loaded.describe()) if as_json else print(loaded, flush=True)
    for warning in loaded.summary.get("warnings", ()):
        print_message(f"Warning: {warning}")


@click.command()
@options.model_argument
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    required=True,
    help="The file to write.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["onnx", "libsvm"], case_sensitive=False),
    help="[default: onnx for FILE.onnx, and libsvm for FILE.model]",
)
@click.option("--float32", is_flag=True, help="Give ONNX float32 inputs and outputs, not float64.")
def export(model: str, output: str, format_name: str | None, float32: bool) -> None:
    """Write a saved model as ONNX or as a LIBSVM model.

    An ONNX model is first checked in onnxruntime. What a format cannot express is refused.

    \b
        widemargin export churn.svm -o churn.onnx
    """
    if (format_name := format_name or FORMATS_BY_SUFFIX.get(Path(output).suffix.lower())) is None:
        raise click.UsageError("Name the output .onnx or .model, or pass --format.")
    if float32 and format_name != "onnx":
        raise click.UsageError("--float32 is only for ONNX.")
    options.check_outputs([output], [model])
    import widemargin
    from widemargin.formats.files import open_atomic

    loaded = widemargin.load(model)
    if format_name == "libsvm":
        widemargin.save_libsvm(loaded, output)
        return
    proto = widemargin.to_onnx(loaded, dtype="float32" if float32 else "float64")
    with open_atomic(output) as file:
        file.write(proto.SerializeToString())
