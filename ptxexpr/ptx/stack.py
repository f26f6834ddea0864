"""The kernel that joins matrices of any type and strides, side by side, into one of float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F64, POINTER, S64, TYPES, U64
from ptxexpr.util.strided import View

_OUT = {"out": POINTER, "rows": U64, "width": U64}
_MATRIX = {"first": POINTER, "row_stride": S64, "column_stride": S64, "width": U64}


class StackKernel(NamedTuple):
    """Takes all its geometry by value, so that a launch needs no upload."""

    dtypes: tuple[
        np.dtype[Any] | None, ...
    ]  # of each part; None for a number, which fills a column

    @staticmethod
    def arguments(out: View, parts: Sequence[View | float]) -> dict[str, float]:
        """Name the arguments. Each matrix has as many rows as `out`."""
        named: dict[str, float] = dict(zip(_OUT, (out.address, *out.shape), strict=True))
        for i, part in enumerate(parts):
            if isinstance(part, View):
                values = part.address, *part.strides, part.shape[1]
                named |= {f"{name}{i}": x for name, x in zip(_MATRIX, values, strict=True)}
            else:
                named[f"number{i}"] = part
        return named

    def generate(self, arch: str) -> Module:
        parameters = dict(_OUT)
        for i, dtype in enumerate(self.dtypes):
            own = {"number": F64} if dtype is None else _MATRIX
            parameters |= {f"{name}{i}": of for name, of in own.items()}
        k = Builder("stack", Signature(parameters))
        machine, (thread, threads) = PtxMachine(k, FLOAT64), k.grid()
        with k.loop(thread, k.mul(k.param("rows"), k.param("width")), threads) as element:
            row, column = k.div(element, k.param("width")), k.rem(element, k.param("width"))
            target = k.index(k.param("out"), element, F64.size)
            for i, dtype in enumerate(self.dtypes):
                # `column` counts from this part's first. Once past its own, it wraps to a huge one.
                width = 1 if dtype is None else k.param(f"width{i}")
                with k.when(k.compare("lt", column, width)):
                    if dtype is None:
                        k.store(target, k.param(f"number{i}"))
                    else:
                        start = k.index(k.param(f"first{i}"), row, k.param(f"row_stride{i}"))
                        source = k.index(start, column, k.param(f"column_stride{i}"))
                        k.store(target, machine.convert(k.load(TYPES[dtype], source), dtype))
                column = k.sub(column, width)
        return k.finish(arch)
