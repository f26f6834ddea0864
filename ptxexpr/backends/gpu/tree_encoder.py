"""Queues `passes.encode_trees` on a GPU. Every size is a bound, so nothing is read back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.cuda import mapped, streams
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import OUT_OF_SPACE
from ptxexpr.ir.trees import Trees
from ptxexpr.passes.const_fold import tier
from ptxexpr.passes.encode_trees import (
    Scratch,
    Tables,
    Target,
    describe,
    encode_tree,
    words_for,
)
from ptxexpr.passes.expansions import bounds
from ptxexpr.passes.steps import STEP_FIELDS
from ptxexpr.ptx.parallel_for import shared_array
from ptxexpr.runtime.job import Arguments
from ptxexpr.runtime.plan import ColumnIndices, TreePlan
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View, addresses, new_view
from ptxexpr.util.tuning import TUNING

_INT32, _INT64, _DOUBLE = map(np.dtype, (np.int32, np.int64, np.float64))
# What a thread has in shared memory: enough for any tree of 64 nodes whose operators are built in.
_SHARED_ENTRIES, _SHARED_STEP_FIELDS = 49, 64 * STEP_FIELDS
_WARPS_PER_MULTIPROCESSOR = 16
_loops: FifoCache[tuple[object, ...], DeviceLoop] = FifoCache(32)


def outline(plan: TreePlan) -> Bytecode:
    """Return bytecode that has only bounds: a word for each node, and no contents."""
    starts = plan.width * np.arange(plan.count)
    words = np.broadcast_to(np.int32(0), (plan.nodes, 2))
    return describe(plan.grammar, plan.width, words, np.stack([starts, starts + plan.width], 1))


def code_bytes(plan: TreePlan) -> int:
    return 8 * plan.count * (words_for(plan.grammar, plan.width) + 2)


class _Code(NamedTuple):
    words: View
    spans: View


class DeviceTreeEncoder:
    """Encodes the forests of one plan, for one table."""

    def __init__(self, device: Device, plan: TreePlan, column_indices: ColumnIndices) -> None:
        self._device, self._plan, self._columns = device, plan, plan.columns(column_indices)
        self._stride = words_for(plan.grammar, plan.width)
        # A warp is as slow as its trees are unlike, so it takes no more than it must.
        warps = _WARPS_PER_MULTIPROCESSOR * device.speed.multiprocessors
        self._spacing = max(
            TUNING.trees_per_warp // 2 ** ((plan.count - 1) // warps).bit_length(), 1
        )
        self._launches: dict[tuple[object, int], Callable[..., None]] = {}

    def __call__(self, call: Arguments) -> tuple[View, View]:
        """Return the words and the spans; those of an earlier pass on this stream, if any."""
        assert call.forest
        plan, device = self._plan, self._device
        trees, derived = call.forest.trees, call.forest.derived.of(_Code)
        parameters = plan.parameter_count(call.parameters)
        key = plan, self._columns, parameters, device.timeline()
        if found := derived.get(key):
            streams.use(found.words)
            return found
        count, size = plan.count, plan.count * self._stride
        memory, fault = CuPtr(device, _DOUBLE, 2 * count + size), mapped.fault_record(device)
        start = (first := memory.address) + 16 * count
        spans = new_view((first, _INT64, (count, 2), (16, 8), device.ordinal, memory, True))
        words = new_view((start, _INT32, (size, 2), (8, 4), device.ordinal, memory, True))
        if (launch := self._launches.get(form := (trees.values.dtype, parameters))) is None:
            target = Target(words, words.part(0, _DOUBLE, size), spans, fault)
            loop = self._loop(trees.values.dtype)
            arguments = trees, parameters, target, self._stride, self._spacing
            launch = self._launches[form] = loop.bind(count * self._spacing, *arguments)
        launch(*addresses(trees), start, start, first, fault.address)
        derived[key] = _Code(words, spans)
        return words, spans

    def _loop(self, dtype: object) -> DeviceLoop:
        device, grammar, width = self._device, self._plan.grammar, self._plan.width
        key = device, grammar, width, self._columns, dtype, (threads := TUNING.trees_per_warp)
        if (loop := _loops.get(key)) is None:
            kept = Tables.of(grammar, self._columns), Scratch.allocate(grammar, width)
            folds = tier(bounds(grammar, width).codes)
            loop = DeviceLoop(
                device, _encode_trees, *kept, threads=threads, paced=False, folds=folds
            )
            _loops.put(key, loop)
        return loop


def _encode_trees(
    item: int,
    tables: Tables,
    scratch: Scratch,
    trees: Trees,
    parameters: int,
    target: Target,
    stride: int,
    spacing: int,
) -> None:
    """Encode a tree with scratch in shared memory; and again in global memory if it overflows."""
    if item % spacing:
        return
    tree, memory = item // spacing, shared_array(_SHARED_ENTRIES + _SHARED_STEP_FIELDS)
    shared = Scratch(memory, memory[_SHARED_ENTRIES:], _SHARED_ENTRIES, _SHARED_STEP_FIELDS)
    if encode_tree(tree, tables, shared, trees, parameters, target, tree * stride) == OUT_OF_SPACE:
        encode_tree(tree, tables, scratch, trees, parameters, target, tree * stride)
