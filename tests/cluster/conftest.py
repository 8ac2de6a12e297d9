import pytest
from distributed import Client, LocalCluster

from widemargin.solvers.smo import decomposition


@pytest.fixture(scope="package", autouse=True)
def client():
    """Yield a client of two one-thread worker processes, which are restarted if they die."""
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as dask_client,
    ):
        yield dask_client


@pytest.fixture(autouse=True)
def limit_working_set_size(monkeypatch):
    """Make small problems take many outer iterations, and shrink, as large ones do."""
    monkeypatch.setattr(decomposition, "MAX_WORKING_SET", 256)
