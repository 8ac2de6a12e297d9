"""`widemargin-svm-scale`."""

import sys
from collections.abc import Sequence

from widemargin.cli.libsvm.command import (
    check_output_path,
    print_warning,
    run_command,
    split_arguments,
)

USAGE = """\
Usage: widemargin-svm-scale [options] data_file

Prints a LIBSVM data file with each feature scaled to a common range.

  -l lower        the minimum scaled value (default -1)
  -u upper        the maximum scaled value (default 1)
  -y lower upper  also scale the labels, to this range
  -s range_file   save the ranges, to scale other files with -r
  -r range_file   scale by saved ranges"""


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(_scale_file, USAGE, arguments)


def _scale_file(arguments: Sequence[str]) -> None:
    flags, (data_file,) = split_arguments(arguments, dict.fromkeys("lusr", 1) | {"y": 2}, {1})
    range_files = {flag.letter: flag.values[0] for flag in flags if flag.letter in "sr"}
    limits = {flag.letter: flag.parse_numbers() for flag in flags if flag.letter in "luy"}
    feature_bounds = limits.get("l", [-1.0]) + limits.get("u", [1.0])
    target_bounds = limits.get("y")
    if any(bounds[0] >= bounds[1] for bounds in (feature_bounds, target_bounds) if bounds):
        raise ValueError("inconsistent lower/upper specification")
    if len(range_files) == 2:
        raise ValueError("cannot use -r and -s simultaneously")
    if "s" in range_files:
        check_output_path(range_files["s"], data_file)

    from widemargin.formats.libsvm.data import read_rows
    from widemargin.formats.libsvm.parser import concatenate_rows, format_rows
    from widemargin.formats.libsvm.ranges import Ranges, read_ranges, write_ranges

    rows = concatenate_rows(list(read_rows(data_file, allow_empty=True)))
    ranges = Ranges.from_rows(rows, feature_bounds, target_bounds)
    if "r" in range_files:
        saved_ranges = read_ranges(range_files["r"])
        for index in sorted(set(ranges.indices.tolist()) - set(saved_ranges.indices.tolist())):
            print_warning(
                f"feature index {index} appeared in file {data_file} was not seen in the scaling "
                f"factor file {range_files['r']}. The feature is scaled to 0."
            )
        ranges = saved_ranges._replace(target=saved_ranges.target or ranges.target)
    if "s" in range_files:
        write_ranges(ranges, range_files["s"])
    output_nnz = 0
    for scaled_rows in ranges.apply(rows):
        sys.stdout.write(format_rows(scaled_rows, "%.17g", "%g"))
        output_nnz += len(scaled_rows.values)
    if output_nnz > len(rows.values):
        print_warning(
            f"original #nonzeros {len(rows.values)}\n       > new      #nonzeros {output_nnz}\n"
            "If feature values are non-negative and sparse, use -l 0 rather than the default -l -1"
        )
