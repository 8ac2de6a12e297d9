"""`widemargin-svm-predict`."""

from collections.abc import Sequence

from widemargin.cli.libsvm.command import check_output_path, run_command, split_arguments

USAGE = """\
Usage: widemargin-svm-predict [options] test_file model_file output_file

Writes a LIBSVM model's prediction for each row of a LIBSVM data file, and prints the score.

  -b 0|1  also write probabilities, from a model that was trained with -b 1 (default 0)
  -q      print nothing"""


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(_predict_file, USAGE, arguments)


def _predict_file(arguments: Sequence[str]) -> None:
    flags, (test_file, model_file, output_file) = split_arguments(arguments, {"b": 1, "q": 0}, {3})
    options = {flag.letter: flag.parse_numbers() for flag in flags}
    check_output_path(output_file, test_file, model_file)

    from widemargin.cli.libsvm.output import RunningScores, format_laplace_model
    from widemargin.formats.files import open_atomic
    from widemargin.formats.libsvm.data import read_rows
    from widemargin.formats.libsvm.model_text import read_model
    from widemargin.formats.libsvm.prediction import Predictor

    def print_line(line: str) -> None:
        if "q" not in options:
            print(line, flush=True)

    model = read_model(model_file)
    with_probabilities = any(options.get("b", []))
    if with_probabilities and not model.has_probabilities:
        raise ValueError("Model does not support probability estimates. Train it with -b 1.")
    if model.has_probabilities and not with_probabilities:
        print_line("Model supports probability estimates, but disabled in prediction.")
    if with_probabilities and model.is_regression and model.prob_a:
        print_line(format_laplace_model(model.prob_a[0]))
        with_probabilities = False
    predictor = Predictor(model)
    scores = RunningScores()
    with open_atomic(output_file) as file:
        if with_probabilities:
            labels = " ".join(map(str, model.labels))
            file.write(f"labels {labels}\n".encode() if labels else b"label normal outlier\n")
        for rows in read_rows(test_file, allow_empty=True):
            outputs = predictor.predict_output_rows(rows, with_probabilities)
            line_format = "%.17g" + " %g" * (outputs.shape[1] - 1) + "\n"
            file.write((line_format * len(outputs) % tuple(outputs.ravel().tolist())).encode())
            scores.add_batch(outputs[:, 0], rows.leading_values[:, 0])
    counts = f"({scores.correct_count}/{scores.row_count})"
    for line in scores.format_scores(model.is_regression):
        print_line(
            f"{line} (regression)" if model.is_regression else f"{line} {counts} (classification)"
        )
