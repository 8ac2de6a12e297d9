"""The Dask back end. The local solvers run on the client, over rows that stay on the workers."""
