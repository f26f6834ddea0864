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
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ops.registry import ALL_OPS
from ptxexpr.passes.const_fold import fold, fold_on
from ptxexpr.ptx.architectures import threads_can_wait
from ptxexpr.ptx.builder import WARP, Builder, Case
from ptxexpr.ptx.loop_builder import LoopBuilder, wrap
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F64, POINTER, S32, S64, U64, Type, immediate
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


def flatten(arguments: tuple[Any, ...]) -> list[Any]:
    """Return what a launch passes for `View`s and numbers in nested tuples."""
    flat: list[Any] = []
    for each in arguments:
        if isinstance(each, View):
            flat += each.address, each.shape[0], *each.strides[:-1]
        else:
            flat += flatten(each) if isinstance(each, tuple) else [each]
    return flat


class LoopKernel(NamedTuple):
    """Calls `function(item, *arguments)`. An item is left undone if that returns False."""

    function: Callable[..., bool | None]
    forms: Any  # the arguments, with a `_Form` for each of their arrays and numbers
    threads: int  # of a block

    @staticmethod
    def of(function: Callable[..., bool | None], arguments: Any, threads: int) -> "LoopKernel":
        def describe(leaf: Any) -> _Form:
            if isinstance(leaf, View):
                return _Form(leaf.dtype, len(leaf.shape), type(leaf) is Own)
            return _Form(np.dtype(type(leaf)))

        return LoopKernel(function, map_leaves(describe, arguments), threads)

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
            with k.block() as give_up:
                intrinsics: dict[object, Callable[..., Any]] = {
                    converge: lambda _: k.synchronize_warp(self.threads) if apart else None,
                    atomic_add: partial(_atomic_add, k),
                    atomic_max: partial(_atomic_max, k),
                    fold: partial(_fold, k, give_up),
                }
                call = Call(LoopBuilder(k), self.function, intrinsics)
                if (done := call.run(wrap(k.cvt(S32, item)), *arguments)) is None:
                    finish()
                else:
                    with k.when(done.handle):
                        finish()
            k.atomic_max(k.param("failed"), immediate(S32, 1))
        return k.finish(arch, _MAX_REGISTERS)


def _atomic_add(k: Builder, call: Call, array: Array, index: Any, count: Any) -> Value:
    return wrap(k.atomic_add(call.element(array, index).address.handle, call.number(count).handle))


def _atomic_max(k: Builder, call: Call, array: Array, index: Any, least: Any) -> None:
    k.atomic_max(call.element(array, index).address.handle, call.number(least).handle)


class _Folder(PtxMachine):
    """Gives up at a library function, as the host's would have other bits."""

    def __init__(self, k: Builder, give_up: Case) -> None:
        super().__init__(k, FLOAT64)
        self._give_up = give_up

    def library(self, name: str, *operands: Lanes) -> Lanes:
        self._give_up()
        return operands[0]


def _fold(k: Builder, give_up: Case, call: Call, code: Any, *operands: Value) -> Value:
    machine, result = _Folder(k, give_up), k.register(F64)
    with k.block() as leave:
        for number in range(len(ALL_OPS)) if isinstance(code, Value) else [code]:
            with k.when(k.compare("eq", call.number(code).handle, number)):
                k.assign(result, *fold_on(machine, number, [(x.handle,) for x in operands]))
                leave()
        give_up()
    return wrap(result)
