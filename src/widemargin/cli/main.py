"""The `widemargin` command."""

from typing import Any

import click

from widemargin import __version__
from widemargin.cli.model_commands import evaluate, explain, export, inspect, predict
from widemargin.cli.terminal import exit_on_broken_pipe, report_errors_briefly
from widemargin.cli.training import compare, fit


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in workflow order, not alphabetical

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with exit_on_broken_pipe():  # click shows an error outside `invoke`
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with report_errors_briefly():
            return super().invoke(ctx)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="widemargin")
def main() -> None:
    """From a table to a tuned support vector machine, and its predictions.

    \b
    widemargin fit customers.csv --target churn -o churn.svm --report churn.html
    widemargin predict churn.svm new.csv

    A table is a CSV, TSV, Excel, Parquet, ARFF or LIBSVM file, which may be gzipped, a directory
    of Parquet files, or - for stdin.
    """


for command in (fit, predict, evaluate, explain, inspect, compare, export):
    main.add_command(command)
