"""Calls on a Dask cluster, with the rows or the formulas shared out among its workers."""
