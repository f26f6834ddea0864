import os

# xdist fills the cores, and BLAS's idle threads would spin on them. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Each of Dask's workers and schedulers would sample its own stacks 100 times a second.
os.environ.setdefault("DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED", "False")
