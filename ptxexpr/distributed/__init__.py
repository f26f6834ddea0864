"""Everything that runs on Dask."""
