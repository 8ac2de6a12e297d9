"""Data files: on each line a label, and then `index:value` for each nonzero feature."""

from collections.abc import Iterator

import scipy.sparse as sp

from widemargin.formats.files import FormatError
from widemargin.formats.libsvm.parser import ParsedRows, Source, concatenate_rows, open_reader
from widemargin.runtime.arrays import Vector


def read_libsvm(
    source: Source, *, n_features: int | None = None, zero_based: bool = False
) -> tuple[sp.csr_array, Vector]:
    r"""Read a LIBSVM data file.

    Parameters
    ----------
    source : str, path-like or binary file
        Text with a label and ascending `index:value` pairs on each line.
    n_features : int, optional
        The number of columns. By default, as many as the largest index needs.
    zero_based : bool, default=False
        Whether column 0 is feature 0. Otherwise it is feature 1.

    Returns
    -------
    X : scipy.sparse.csr_array of shape (n_samples, n_features)
        The features.
    y : ndarray of shape (n_samples,)
        The labels, as float64.

    Raises
    ------
    ValueError
        If the file is malformed. The message names the line and the cause.

    Examples
    --------
    >>> import io, widemargin
    >>> X, y = widemargin.read_libsvm(io.BytesIO(b"+1 1:0.5 3:2\n-1 2:4\n"))
    >>> X.toarray().tolist(), y.tolist()
    ([[0.5, 0.0, 2.0], [0.0, 4.0, 0.0]], [1.0, -1.0])
    """
    rows = concatenate_rows(list(read_rows(source, zero_based)))
    return _convert_rows(rows, n_features, zero_based)


def read_batches(
    source: Source, *, n_features: int | None = None, zero_based: bool = False
) -> Iterator[tuple[sp.csr_array, Vector]]:
    """Yield the result of `read_libsvm` for about a megabyte of the file at a time."""
    return (_convert_rows(rows, n_features, zero_based) for rows in read_rows(source, zero_based))


def read_rows(
    source: Source, zero_based: bool = True, *, allow_empty: bool = False
) -> Iterator[ParsedRows]:
    """Yield the rows in batches, with the file's feature indices."""
    with open_reader(source) as reader:
        rows = None
        for rows in reader.read_batches(first_index=int(not zero_based)):
            yield rows
        if rows is None and not allow_empty:
            raise FormatError(f"{reader.name} has no rows.")


def _convert_rows(
    rows: ParsedRows, n_features: int | None, zero_based: bool
) -> tuple[sp.csr_array, Vector]:
    feature_count = count_features(rows, n_features, zero_based)
    return rows.to_csr(int(not zero_based), feature_count), rows.leading_values[:, 0]


def count_features(rows: ParsedRows, n_features: int | None, zero_based: bool) -> int:
    """Return `n_features`, validated, or by default the smallest count that holds `rows`."""
    min_count = max(rows.max_index + zero_based, 1)
    if n_features is not None and n_features < min_count:
        raise FormatError(
            f"The file has feature {rows.max_index}, so n_features must be at least {min_count}. "
            f"Got {n_features}."
        )
    return n_features or min_count
