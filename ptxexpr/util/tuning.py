"""The thresholds that decide how work is split, and where it runs. None changes what is computed.

The defaults come from the benchmarks. Tests set the fields of `TUNING` to reach, with small inputs,
the paths that large ones take.
"""

from dataclasses import dataclass

_MB = 2**20


@dataclass(slots=True)
class Tuning:
    # GPU launches
    launch_seconds: float = 0.1  # a display's watchdog ends a kernel after a few seconds
    max_tasks: int = 2**22  # in one launch, which bounds the segments' totals at 32 MB each
    max_partial_bytes: int = 32 * _MB  # of the segments' sums of products, in one launch
    interpreted_node_seconds: float = 1.5e-14  # that interpreting adds for one node and row

    # Chunks, where memory is no limit
    transferred_chunk_bytes: int = 64 * _MB  # of a chunk that crosses the bus
    local_chunk_bytes: int = 256 * _MB

    # Copies between the host and a GPU
    min_transferred_work: int = 1_000_000  # nodes × rows; a core does less in one round trip
    min_staged_bytes: int = 6 * _MB  # for less, the driver's own staging is faster
    staging_slot_bytes: int = 4 * _MB
    min_gathered_bytes: int = 4 * _MB  # that downloading a strided array whole would waste

    # The CPU engine, in rows × instructions
    cpu_task_work: int = 20_000_000  # the most in one task
    cpu_slice_work: int = 60_000_000  # between two chances for Ctrl-C

    # The passes
    nodes_per_thread: int = 15_000  # fewer do not repay waking a thread
    min_device_nodes: int = 20_000  # a GPU's thread is slow, so it takes many to beat a core
    min_device_formulas: int = 200
    trees_per_warp: int = (
        4  # of the one-scan encoder: more diverge, and fewer leave the GPU waiting
    )

    # Common subexpressions
    cse_time_share: float = 0.04  # of a pass over the rows, which may go to finding them
    cse_nodes_per_column: int = 200  # fewer do not repay copying the table's columns

    # Fits
    fit_batch_bytes: int = 192 * _MB  # of the solver's state, for the problems solved together
    max_unpolled_passes: int = 12  # on a GPU, between two reads of the statuses

    # Dask
    dask_piece_bytes: int = 8 * 10**6  # Dask warns of a task above 10 MB


TUNING = Tuning()
