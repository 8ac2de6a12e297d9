"""Count a fit's kernel evaluations, and compare their number and cost with lower bounds.

Verifying the optimum needs a kernel value for every row and support vector of each binary
problem. Each value costs at least as much as one entry of a plain matrix product.
"""

from collections import Counter
from functools import partial
from time import process_time
from unittest.mock import patch

import numpy as np
from libraries import create_fit_call
from threadpoolctl import threadpool_limits
from timing import time_call
from workloads import create_argument_parser, load_split, read_workloads, to_dense

from widemargin.gram.inverted_index import InvertedIndex
from widemargin.gram.tiled import TiledGram


def count_min_evaluations(model, y) -> int:
    dual_coef = to_dense(model.dual_coef_)
    if len(dual_coef) == 1:
        return len(y) * dual_coef.size
    class_sizes = np.unique(y, return_counts=True)[1]
    support_masks = np.split(dual_coef != 0, model.n_support_.cumsum()[:-1], axis=1)
    # The rows of a class's coefficients are its pairs with each other class, in order.
    return sum(
        int(is_support.sum(axis=1) @ (class_sizes[index] + np.delete(class_sizes, index)))
        for index, is_support in enumerate(support_masks)
    )


def time_matmul_entry(feature_count: int) -> float:
    """Return the seconds per entry of a dense float32 matrix product on one thread."""
    left = np.ones((512, feature_count), np.float32)
    out = np.empty((512, 512), np.float32)
    with threadpool_limits(1):
        return time_call(partial(np.matmul, left, left.T.copy(), out), 0.05)[0] / out.size


def profile_fit(model, X, y) -> Counter:
    """Fit on one thread, and return the total seconds, kernel seconds and kernel evaluations."""
    totals = Counter()

    def patch_method(owner, name, count_evaluations):
        method = getattr(owner, name)

        def call_method(*arguments, **keywords):
            seconds, result = time_call(partial(method, *arguments, **keywords))
            totals.update(kernel_seconds=seconds, evaluations=int(count_evaluations(*arguments)))
            return result

        return patch.object(owner, name, call_method)

    def count_block_entries(gram, rows, columns, *_):
        return rows.sizes @ columns.sizes

    with (
        patch_method(TiledGram, "multiply", count_block_entries),
        patch_method(TiledGram, "compute_block", count_block_entries),
        patch_method(InvertedIndex, "write_columns", lambda *arguments: arguments[-2].size),
    ):
        totals["seconds"], _ = time_call(partial(model.set_params(n_jobs=1).fit, X, y))
    return totals


if __name__ == "__main__":
    args = create_argument_parser(__doc__).parse_args()
    print("workload | evaluations / minimum | ns each | ns in a matmul | other time | CPU use")
    for workload in read_workloads(args.workloads):
        if workload.group == "fit":
            X, y, *_ = load_split(workload, args.data, args.seed)
            model = create_fit_call("widemargin", workload, X, y)()
            totals = profile_fit(model, X, y)
            cpu_start = process_time()
            seconds, _ = time_call(partial(model.set_params(n_jobs=None).fit, X, y))
            cpu_use = (process_time() - cpu_start) / seconds
            ratio = totals["evaluations"] / count_min_evaluations(model, y)
            print(
                f"{workload.name} | {ratio:.1f} | "
                f"{1e9 * totals['kernel_seconds'] / max(totals['evaluations'], 1):.2f} | "
                f"{1e9 * time_matmul_entry(X.shape[1]):.2f} | "
                f"{1 - totals['kernel_seconds'] / totals['seconds']:.0%} | {cpu_use:.1f}"
            )
