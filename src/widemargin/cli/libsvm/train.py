"""`widemargin-svm-train`."""

from collections.abc import Sequence
from pathlib import Path

from widemargin.cli.libsvm.command import check_output_path, run_command
from widemargin.cli.libsvm.options import parse_options

USAGE = """\
Usage: widemargin-svm-train [options] training_file [model_file]

Trains on a LIBSVM data file, and writes a LIBSVM model (by default, to training_file.model here).

  -s type     0 C-SVC (default), 1 nu-SVC, 2 one-class, 3 epsilon-SVR, 4 nu-SVR
  -t kernel   0 linear       u'v
              1 polynomial   (gamma u'v + coef0)^degree
              2 RBF          exp(-gamma |u-v|^2) (default)
              3 sigmoid      tanh(gamma u'v + coef0)
              4 precomputed  each row is 0:serial_number, then all its kernel values
  -d degree   default 3
  -g gamma    default 1 / the largest feature index
  -r coef0    default 0
  -c cost     C, for -s 0, 3 and 4 (default 1)
  -n nu       for -s 1, 2 and 4 (default 0.5)
  -p epsilon  the half width of the tube, for -s 3 (default 0.1)
  -m size     the cache, in MB (default 100)
  -e tol      the stopping tolerance (default 0.001)
  -h 0|1      shrinking (default 1)
  -b 0|1      also fit a probability model (default 0)
  -wN weight  multiply C by this for the class with label N, for -s 0
  -v folds    print a cross-validation score, and write no model
  -q          print no log"""


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(_train_file, USAGE, arguments)


def _train_file(arguments: Sequence[str]) -> None:
    options, (training_file, *model_files) = parse_options(arguments)
    model_file = model_files[0] if model_files else f"{Path(training_file).name}.model"
    check_output_path(model_file, training_file)

    from widemargin.cli.libsvm.training import run_training

    run_training(training_file, model_file, options)
