"""Time one fit on two overlapping Gaussians: on two one-thread workers, or two local threads.

python benchmarks/cluster.py cluster 400000
python benchmarks/cluster.py local 400000
"""

import argparse
import logging
from time import process_time

import dask.array as da
from distributed import Client, LocalCluster
from timing import get_peak_megabytes, time_call

import widemargin

FEATURE_COUNT = 28
CHUNK_ROW_COUNT = 50_000


def generate_gaussians(row_count: int, separation: float) -> tuple[da.Array, da.Array]:
    """Return lazy X and y of two unit Gaussians whose centers are `separation` apart."""
    rng = da.random.default_rng(0)
    y = rng.integers(0, 2, row_count, chunks=CHUNK_ROW_COUNT)
    noise = rng.standard_normal((row_count, FEATURE_COUNT), chunks=(CHUNK_ROW_COUNT, -1))
    return noise + y[:, None] * (separation / FEATURE_COUNT**0.5), y


def measure_fit(estimator_name: str, warm_up_data: tuple, data: tuple) -> None:
    model = getattr(widemargin, estimator_name)(n_jobs=2).fit(*warm_up_data)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("widemargin.cluster").setLevel(logging.INFO)
    initial_megabytes = get_peak_megabytes()
    cpu_start = process_time()
    seconds, _ = time_call(lambda: model.fit(*data))
    print(
        f"{seconds:.2f} s, {process_time() - cpu_start:.2f} s of CPU time in this process; "
        f"{len(getattr(model, 'support_', ())):,} support vectors; "
        f"peak memory {get_peak_megabytes()} MB, {initial_megabytes} MB before the fit"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["cluster", "local"])
    parser.add_argument("rows", type=int)
    parser.add_argument("--gap", type=float, default=2.0, help="distance between the centers")
    parser.add_argument("--model", default="SVC", choices=["SVC", "LinearSVC"])
    args = parser.parse_args()
    datasets = [generate_gaussians(row_count, args.gap) for row_count in (5000, args.rows)]
    if args.backend == "local":
        measure_fit(args.model, *da.compute(*datasets))
    else:
        cluster = LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        with cluster, Client(cluster):
            measure_fit(args.model, *datasets)
