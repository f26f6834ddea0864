"""Takes the vector-Jacobian product of formulas' values, without storing the Jacobian."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

from ptxexpr.backends.selection import backend_at
from ptxexpr.calls.bound import bind
from ptxexpr.calls.derivatives import by_parameters_and_columns
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.tree_binding import Derivatives
from ptxexpr.cuda import streams
from ptxexpr.jit.loops import helper
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.options import Settings
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import padded
from ptxexpr.runtime.job import SCRATCH_BYTES
from ptxexpr.runtime.sinks import Vjp, VjpLayout
from ptxexpr.util.strided import Array, block_part, device_of, reshaped

# The tasks that keep all of a back end busy, and the fewest rows that repay starting one.
_CPU_TASKS, _GPU_TASKS = (64, 1024), (4096, 256)
_MIN_BUNDLE = 8  # formulas, so that the bundles' sums are far smaller than a Jacobian


class Product(NamedTuple):
    """Holds float64 sums of cotangent × derivative, where the cotangents are."""

    by_parameter: Array  # (formulas, parameters)
    by_column: Array  # (columns, padded rows)
    columns: list[int]  # their indices in the data. No formula uses any other that was wanted.


def vjp(
    formulas: Formulas,
    data: object,
    params: object,
    variables: tuple[str, ...] | None,
    settings: Settings,
    cotangents: Array,
    width: int,
    wanted: Container[int],
) -> Product:
    """Queue the product by `width` declared parameters, all or none, and by the `wanted` columns.

    `cotangents` is (formulas, rows), not empty, in the call's dtype and on its device.
    """
    bound = bind(formulas, data, params, variables, settings, differentiated=Derivatives.STRICT)
    batch, backend = bound.batch, backend_at(device_of(cotangents))
    assert (cotangents.shape, cotangents.dtype) == (
        (formulas.count, batch.rows),
        batch.format.dtype,
    )
    assert not bound.store or bound.store.backend is backend
    columns = sorted({index for index in bound.column_indices if index in wanted})
    plan = by_parameters_and_columns(bound, (formulas.named or ())[:width], width, columns)
    layout = _lay_out(backend, formulas.count, width, len(columns), padded(batch.rows))
    job = bound.job._replace(plan=plan, sink=Vjp(), engine="interpreted", layout=layout)
    streams.hold(bound.store, plan)
    with backend:
        sums = backend.empty((layout.size,), FLOAT64.dtype)
        if layout.size:
            batch = backend.readable(batch, job)
            arguments = bound.arguments._replace(cotangents=cotangents)
            backend.prepare(job, batch)(batch, arguments, sums)
        by_parameter, by_column = (_merged(backend, parts) for parts in layout.split(sums))
        backend.synchronize()
    return Product(by_parameter, by_column, columns)


def _lay_out(
    backend: LocalBackend, formulas: int, parameters: int, columns: int, pitch: int
) -> VjpLayout:
    """Cut the rows, and then the formulas, into enough tasks whose sums fit in scratch memory."""
    tasks, min_span = _CPU_TASKS if backend.ordinal is None else _GPU_TASKS

    def most_parts(sums: int) -> int:
        return max(SCRATCH_BYTES // 8 // max(sums, 1), 1)

    segments = min(math.ceil(pitch / min_span), tasks, most_parts(formulas * parameters))
    bundles = min(tasks // segments, most_parts(columns * pitch))
    bundle = max(math.ceil(formulas / bundles), _MIN_BUNDLE if columns else 1)
    span = padded(math.ceil(pitch / segments))
    return VjpLayout(formulas, parameters, columns, pitch, span, bundle)


def _merged(backend: LocalBackend, parts: Array) -> Array:
    """Queue the sum of a dense array along its first axis."""
    count, size = parts.shape[0], math.prod(parts.shape[1:])
    if count == 1 or not size:
        return block_part(parts, 0, parts.shape[1:])
    out = backend.empty((size,), FLOAT64.dtype)
    backend.parallel_for(_add_parts, size, reshaped(parts, (count, size)), out)()
    return reshaped(out, parts.shape[1:])


@helper
def _add_parts(index: int, parts: Any, out: Any) -> None:
    total = 0.0
    for part in range(len(parts)):
        total += parts[part, index]
    out[index] = total
