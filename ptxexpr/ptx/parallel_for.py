"""The kernel that runs a loop's helper for many items, each on one thread, and its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.jit.builder import Array, Value, map_leaves
from ptxexpr.jit.loops import atomic_add, atomic_max, converge
from ptxexpr.jit.translator import Call
from ptxexpr.passes.const_fold import EVERY_OPERATOR, fold
from ptxexpr.ptx.architectures import threads_can_wait
from ptxexpr.ptx.builder import WARP, Builder, Case
from ptxexpr.ptx.fold import emit_fold
from ptxexpr.ptx.loop_builder import LoopBuilder, wrap
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F64, POINTER, S32, S64, SHARED, U64, Type, immediate
from ptxexpr.util.strided import View

_MAX_REGISTERS = 96  # with which 10,000 items run at once on 128 multiprocessors
_FIRST = {
    "first": U64,  # of this launch's items
    "stop": U64,
    "failed": POINTER,  # an int32, which is set if an item is left undone. Null if none can be.
    "own": POINTER,  # (threads, own_bytes)
    "own_bytes": S64,
}


class Own(View):
    """An array that each thread has one of. Its address counts from the thread's memory."""


def shared_array(length: int) -> Any:
    """Return int32 in shared memory for this thread alone, in a loop on the GPU.

    A loop may have one such array, of a constant length. An odd one avoids bank conflicts.
    """
    raise TypeError("only compiled code has shared memory")


@dataclass(frozen=True, slots=True)
class _Form:
    dtype: np.dtype[Any]
    axes: int = 0
    own: bool = False

    @property
    def parameters(self) -> list[Type]:
        if not self.axes:
            return [F64 if self.dtype.kind == "f" else S32]
        return [U64 if self.own else POINTER, S32, S32][: 1 + self.axes]


def flatten(arguments: tuple[Any, ...], forms: list[object] | None = None) -> list[Any]:
    """Return what a launch passes for `View`s and numbers in nested tuples.

    Append to `forms` all that the kernel depends on.
    """
    flat: list[Any] = []
    forms = [] if forms is None else forms
    for each in arguments:
        if isinstance(each, View):
            address, dtype, shape, strides = each[:4]
            flat += address, shape[0], *strides[:-1]
            forms += dtype, len(shape)
        else:
            forms.append(type(each))
            flat += flatten(each, forms) if isinstance(each, tuple) else [each]
    return flat


class LoopKernel(NamedTuple):
    """Calls `function(item, *arguments)`. An item is left undone if that returns False."""

    function: Callable[..., bool | None]
    forms: Any  # the arguments, with a `_Form` for each of their arrays and numbers
    threads: int  # of a block
    folds: frozenset[int]  # a `const_fold.tier`. Folding any other operator leaves the item undone.

    @staticmethod
    def of(
        function: Callable[..., bool | None],
        arguments: Any,
        threads: int,
        folds: frozenset[int] = EVERY_OPERATOR,
    ) -> "LoopKernel":
        def describe(leaf: Any) -> _Form:
            if isinstance(leaf, View):
                return _Form(leaf.dtype, len(leaf.shape), type(leaf) is Own)
            return _Form(np.dtype(type(leaf)))

        return LoopKernel(function, map_leaves(describe, arguments), threads, folds)

    def generate(self, arch: str) -> Module:
        types: list[Type] = []
        map_leaves(lambda form: types.extend(form.parameters), self.forms)
        parameters = _FIRST | {f"argument{i}": of for i, of in enumerate(types)}
        k = Builder(self.function.__name__.lstrip("_"), Signature(parameters), self.threads)
        (thread, threads), numbers = k.grid(), count()
        own = k.index(k.param("own"), thread, k.param("own_bytes"))

        def receive(form: _Form) -> Value | Array:
            first, *rest = (k.param(f"argument{next(numbers)}") for _ in form.parameters)
            if not form.axes:
                return wrap(k.compare("ne", first, 0) if form.dtype.kind == "b" else first)
            address = wrap(k.index(own, first, 1) if form.own else first)
            length, *strides = map(wrap, rest)
            return Array(address, form.dtype, (length,), tuple(strides), fixed=True)

        arguments = map_leaves(receive, self.forms)
        apart = 1 < self.threads < WARP and threads_can_wait(arch)
        first = k.add(k.param("first"), thread)
        with k.loop(first, k.param("stop"), threads) as item, k.block() as finish:
            with k.block() as leave_undone:
                intrinsics: dict[object, Callable[..., Any]] = {
                    converge: lambda _: k.synchronize_warp(self.threads) if apart else None,
                    shared_array: partial(_shared_array, k, self.threads),
                    atomic_add: partial(_atomic_add, k),
                    atomic_max: partial(_atomic_max, k),
                    fold: partial(_fold, k, self.folds, leave_undone),
                }
                call = Call(LoopBuilder(k), self.function, intrinsics)
                if (done := call.run(wrap(k.cvt(S32, item)), *arguments)) is None:
                    finish()
                else:
                    with k.when(done.handle):
                        finish()
            k.atomic_max(k.param("failed"), immediate(S32, 1))
        return k.finish(arch, _MAX_REGISTERS)


def _shared_array(k: Builder, threads: int, _: Call, length: int) -> Array:
    block = k.reserve(SHARED, threads * length * S32.size)
    return Array(wrap(k.element(block, k.special("tid.x"), length * S32.size)), np.dtype(np.int32))


def _atomic_add(k: Builder, call: Call, array: Array, index: Any, count: Any) -> Value:
    return wrap(k.atomic_add(call.element(array, index).address.handle, call.number(count).handle))


def _atomic_max(k: Builder, call: Call, array: Array, index: Any, least: Any) -> None:
    k.atomic_max(call.element(array, index).address.handle, call.number(least).handle)


def _fold(
    k: Builder, folds: frozenset[int], leave_undone: Case, call: Call, code: Any, *operands: Any
) -> Value:
    codes = folds if isinstance(code, Value) else [code]
    number, *reals = (call.number(x).handle for x in (code, *operands))
    return wrap(emit_fold(k, codes, number, reals, leave_undone))
