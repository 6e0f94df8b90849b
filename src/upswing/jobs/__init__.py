"""Running many runs: in local processes, as one vmapped program, or on a Dask cluster."""
