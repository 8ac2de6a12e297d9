"""The commands that train: `fit` and `compare`."""

from math import isfinite
from typing import Any

import click

from widemargin.cli import options
from widemargin.cli.terminal import open_progress_bar, print_json, print_message

split_option = click.option(
    "--split",
    metavar="random|group=COLUMN|time=COLUMN",
    help="How rows are held out.  [default: by a repeated identifier or the date order, if any]",
)


@click.command()
@options.table_argument
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(dir_okay=False), help="Save the model."
)
@options.report_option
@options.training_options
@split_option
@click.option(
    "--compress", is_flag=True, help="Keep only enough support vectors for 99.5% agreement."
)
@click.option(
    "--max-time",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    help="Train on as many rows as this time allows.  [default: as many as lower the error]",
)
@options.json_option
@options.reading_options
def fit(table: str, output: str | None, report: str | None, as_json: bool, **settings: Any) -> None:
    """Tune a model on a table, and score it on held-out rows.

    Numbers, categories, dates, text and missing values are recognised and scaled, and each
    decision is printed. The saved model is then trained on all of the rows.

    \b
    widemargin fit customers.csv --target churn -o churn.svm --report churn.html
    """
    options.check_outputs([output, report], [table])
    with open_progress_bar() as progress:
        from widemargin.formats.model_file import save
        from widemargin.tables.fitting import fit_table

        model = fit_table(table, progress=progress, **settings)
        if output:
            save(model, output)
        if report:
            progress("Drawing the report", 0.99)
            model.report(report)
    print_json(model.summary) if as_json else print(model, flush=True)
    if output:
        print_message(
            f"Saved the model as {output}" + f", and the report as {report}" * bool(report) + "."
        )
    else:
        print_message(
            f"Saved the report as {report}. " * bool(report) + "To keep the model, pass -o FILE."
        )


@click.command()
@options.table_argument
@options.training_options
@split_option
@options.json_option
@options.reading_options
def compare(table: str, as_json: bool, **settings: Any) -> None:
    """Score the tuned SVM beside other kinds of model.

    All get the same columns and the same folds. The others are scikit-learn's.

    \b
    widemargin compare customers.csv --target churn
    """
    with open_progress_bar() as progress:
        from widemargin.tables.comparison import compare_table

        comparison = compare_table(table, progress=progress, **settings)
    if as_json:
        models = [
            {name: _convert_to_json(value) for name, value in result._asdict().items()}
            for result in comparison
        ]
        print_json({"metric": comparison.scoring, "split": comparison.split, "models": models})
    else:
        print(comparison)


def _convert_to_json(value: Any) -> Any:
    """Convert an array to a list, and NaN or infinity to None."""
    if hasattr(value, "tolist"):
        return list(map(_convert_to_json, value.tolist()))
    return None if isinstance(value, float) and not isfinite(value) else value
