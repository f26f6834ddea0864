"""Encodes a large population on the GPU, running the host's passes with one thread per formula."""

from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.backends.gpu.device_program import goes_to_gpu, nodes_on, round_up
from ptxexpr.cuda import streams
from ptxexpr.cuda.copies import download, to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together, clear
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import ARITY, SHORTHANDS, Nodes, Program
from ptxexpr.jit.builder import map_leaves
from ptxexpr.passes.const_fold import CORE, tier
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions
from ptxexpr.passes.emit_bytecode import MAX_WORDS_PER_NODE, BytecodeBuffer
from ptxexpr.passes.inline import MacroTable
from ptxexpr.passes.pipeline import EncodeOptions, Encoding, Workspace, encode_into
from ptxexpr.passes.value_numbering import reset
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View

_INT32, _INT64, _DOUBLE, _BOOL = map(np.dtype, (np.int32, np.int64, np.float64, np.bool_))
# The kernel reports in one int32 array: a failure flag, and then `BytecodeBuffer.counters`.
_FAILED, _WORDS, _SLOTS, _CODES_OFFSET = range(4)  # the last is that of `BytecodeBuffer.codes`
_REPORT_LENGTH = _CODES_OFFSET + -(-len(ARITY) // _INT32.itemsize)
# Each launch takes the formulas that the one before left undone: with a workspace that is so many
# times the usual, and with a kernel that can fold these operators. Folding all compiles slowly.
_ATTEMPTS = (1, tier(())), (2, tier(())), (2, CORE), (8, CORE)


class Target(NamedTuple):
    """Holds the device arrays that an encoding kernel fills."""

    code: Any  # a `BytecodeBuffer`, in which a formula that is not finished has an empty span
    outputs: View  # as in `Encoding`
    report: View

    @staticmethod
    def allocate(device: Device, count: int, width: int, size: int) -> "Target":
        """Allocate for so many formulas, Jacobian columns and words."""
        shapes = (size, 2), (count, width), (count, 2), (_REPORT_LENGTH,)
        specs = zip(shapes, (_INT32, _INT32, _INT64, _INT32), strict=True)
        words, outputs, spans, report = allocate_together(device, *specs)
        code = (
            words,
            words.part(0, _DOUBLE, size),
            clear(device, spans),
            report.part(_CODES_OFFSET, _BOOL, len(ARITY)),
            report.part(_WORDS, _INT32, _CODES_OFFSET - _WORDS),
        )
        return Target(BytecodeBuffer._make(code), outputs, clear(device, report))

    @property
    def slots(self) -> View:
        """Return where the most slots of any formula are counted: (1,) in int32."""
        return self.report.part(_SLOTS, _INT32, 1)


class _Encoder(NamedTuple):
    """Holds an encoding kernel and its device tables. A search reuses a few of these throughout."""

    loop: DeviceLoop
    no_cse: Any
    capacity: int  # the most nodes that a simplified formula may have


_encoders: FifoCache[tuple[object, ...], _Encoder] = FifoCache(32)


def encode(device: Device, program: Program, options: EncodeOptions) -> Encoding | None:
    """Encode a program into device memory, or return None if the host should encode it.

    The host does so if there are few formulas, if they grow unusually, or if the GPU is full.
    """
    max_nodes = program.longest()
    if not goes_to_gpu(options.growth * program.size, options.growth * max_nodes):
        return None
    try:
        with device if streams.may_wait() else streams.detached(device):
            return _encode(device, program, options, max_nodes)
    except OutOfMemoryError:
        return None


def _encode(
    device: Device, program: Program, options: EncodeOptions, max_nodes: int, min_words: int = 0
) -> Encoding | None:
    count, width = len(program), options.wrt.width if options.wrt else 0
    # At most every other node of a tree is a macro of several operands.
    inlining = (MacroTable.of(program.macros).longest + 1) // 2
    # Size the bytecode buffer for half the worst-case growth, which formulas seldom average.
    growth = (inlining * options.growth + 1) // 2
    size = max(MAX_WORDS_PER_NODE * (growth * program.size + count), min_words)
    # Hold these until the download: the program may drop its device copy meanwhile.
    nodes, target = nodes_on(device, program), None
    own_cse = options.cse.columns and upload_cse(device, options.cse)
    for times, tried in _ATTEMPTS:
        folds = tried
        if tried == CORE and program.late:  # the host folds any that only derivatives bring
            folds = CORE | SHORTHANDS | tier(np.unique(program.nodes.codes).tolist())
        room = times * inlining * round_up(max_nodes)
        loop, no_cse, capacity = _encoder_for(device, program, options, room, folds)
        if max(size, MAX_WORDS_PER_NODE * count * (capacity + 1)) >= 2**31:
            break
        if target:
            clear(device, target.report.part(_FAILED, _INT32, 1))
        target = target or Target.allocate(device, count, width, size)
        loop.queue(count, target.report, nodes, own_cse or no_cse, target.code, target.outputs)
        download(device, target.report.address, report := np.empty(_REPORT_LENGTH, _INT32))
        failed, used, slots = report[:_CODES_OFFSET].tolist()
        if used > size:  # `used` also counts the words that did not fit
            return _encode(device, program, options, max_nodes, 2 * used)
        if not failed:
            codes = report[_CODES_OFFSET:].view(np.bool_)[: len(ARITY)]
            code = Bytecode(target.code.words, target.code.spans, codes, slots)
            return Encoding(code, target.outputs)
    return None


def _encoder_for(
    device: Device, program: Program, options: EncodeOptions, max_nodes: int, folds: frozenset[int]
) -> _Encoder:
    resolver, columns, wrt, _ = options
    key = device, program.macros, resolver.key, columns, wrt, max_nodes, folds
    if (found := _encoders.get(key)) is None:
        no_cse = upload_cse(device, NO_CSE)
        # Every thread has a workspace, so keep it small.
        workspace = Workspace.allocate(program.macros, options, max_nodes, headroom=0)
        loop = DeviceLoop(device, _encode_one, workspace, folds=folds)
        _encoders.put(key, found := _Encoder(loop, no_cse, len(workspace.scheduled.codes)))
    return found


def upload_cse(device: Device, cse: CommonSubexpressions) -> Any:
    return map_leaves(lambda x: to_device(device, x) if np.ndim(x) else x, cse)


def _encode_one(
    formula: int,
    workspace: Workspace,
    source: Nodes,
    cse: CommonSubexpressions,
    target: BytecodeBuffer,
    outputs: Any,
) -> bool:
    """Encode one formula on one GPU thread, unless an earlier launch has; tell whether it fits."""
    if target.spans[formula, 1]:
        return True
    reset(workspace.simplifier.graph)
    nodes = source.starts[formula], source.starts[formula + 1]
    return encode_into(source, nodes, workspace, cse, target, outputs, formula)
