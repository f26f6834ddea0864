"""Encodes a large population on the GPU, running the host's passes with one thread per formula."""

from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.backends.gpu.device_program import goes_to_gpu, nodes_on, round_up
from ptxexpr.cuda.copies import download, to_device, to_host, upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate_together, clear
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import ARITY, Nodes, Program
from ptxexpr.jit.builder import map_leaves
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions
from ptxexpr.passes.emit_bytecode import MAX_WORDS_PER_NODE, BytecodeBuffer
from ptxexpr.passes.inline import MacroTable
from ptxexpr.passes.pipeline import EncodeOptions, Encoding, Workspace, encode_into
from ptxexpr.passes.pipeline import encode as encode_on_host
from ptxexpr.passes.value_numbering import reset
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View

_INT32, _INT64, _DOUBLE, _BOOL = map(np.dtype, (np.int32, np.int64, np.float64, np.bool_))
# The kernel reports in one int32 array, which starts with a failure flag.
_COUNTERS_OFFSET = 1  # of `BytecodeBuffer.counters`
_CODES_OFFSET = 3  # of `BytecodeBuffer.codes`
_REPORT_LENGTH = _CODES_OFFSET + -(-len(ARITY) // _INT32.itemsize)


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
        with device:
            return _encode(device, program, options, max_nodes)
    except OutOfMemoryError:
        return None


def _encode(
    device: Device, program: Program, options: EncodeOptions, max_nodes: int, min_words: int = 0
) -> Encoding | None:
    count, width = len(program), options.wrt.width if options.wrt else 0
    # At most every other node of a tree is a macro of several operands.
    inlining = (MacroTable.of(program.macros).longest + 1) // 2
    loop, cse, capacity = _encoder_for(device, program, options, inlining * round_up(max_nodes))
    if (max_words := MAX_WORDS_PER_NODE * count * (capacity + 1)) >= 2**31:
        return None
    if options.cse.columns:
        cse = _upload_cse(device, options.cse)

    # Size the bytecode buffer for half the worst-case growth, which formulas seldom average.
    growth = (inlining * options.growth + 1) // 2
    size = min(max(MAX_WORDS_PER_NODE * (growth * program.size + count), min_words), max_words)
    shapes = (size, 2), (count, width), (count, 2), (_REPORT_LENGTH,)
    specs = zip(shapes, (_INT32, _INT32, _INT64, _INT32), strict=True)
    words, outputs, spans, report = allocate_together(device, *specs)
    clear(device, spans)  # a formula that the GPU does not finish keeps an empty span
    if width:
        clear(device, outputs)
    clear(device, report)
    target = (
        words,
        words.part(0, _DOUBLE, size),
        spans,
        report.part(_CODES_OFFSET, _BOOL, len(ARITY)),
        report.part(_COUNTERS_OFFSET, _INT32, _CODES_OFFSET - _COUNTERS_OFFSET),
    )
    # Hold these until the download: the program may drop its device copy meanwhile.
    nodes = nodes_on(device, program)
    loop.queue(count, report, nodes, cse, BytecodeBuffer._make(target), outputs)
    download(device, report.address, host_report := np.empty(_REPORT_LENGTH, _INT32))
    failed, used, slots = host_report[:_CODES_OFFSET].tolist()
    if used > size:  # `used` also counts the words that did not fit, so one more run is enough
        return _encode(device, program, options, max_nodes, 2 * used)
    code = Bytecode(words, spans, host_report[_CODES_OFFSET:].view(np.bool_)[: len(ARITY)], slots)
    if failed:
        return _finish_on_host(device, program, options, code, outputs, used)
    return Encoding(code, to_host(device, outputs))


def _finish_on_host(
    device: Device,
    program: Program,
    options: EncodeOptions,
    code: Bytecode,
    outputs: View,
    used: int,
) -> Encoding | None:
    """Encode on the host the formulas that the GPU could not, and append their bytecode.

    They need the host's math library for folding, an uncommon power, or a larger workspace. Return
    None if their bytecode does not fit after the `used` words.
    """
    spans = to_host(device, code.spans)
    unfinished = np.flatnonzero(spans[:, 1] == 0)
    rest, rest_outputs = encode_on_host(program.take(unfinished), options)
    if used + len(rest.words) > code.words.shape[0]:
        return None
    spans[unfinished] = rest.spans + used
    free_address = code.words.address + used * code.words.strides[0]
    upload(device, [(code.spans.address, spans), (free_address, rest.words)])
    device.synchronize()  # as other streams will read them
    host_outputs = to_host(device, outputs)
    host_outputs[unfinished] = rest_outputs
    code = code._replace(codes=code.codes | rest.codes, slots=max(code.slots, rest.slots))
    return Encoding(code, host_outputs)


def _encoder_for(
    device: Device, program: Program, options: EncodeOptions, max_nodes: int
) -> _Encoder:
    resolver, columns, wrt, _ = options
    key = device, program.macros, resolver.key, columns, wrt, max_nodes
    if (found := _encoders.get(key)) is None:
        no_cse = _upload_cse(device, NO_CSE)
        # Every thread has a workspace, so keep it small. The host takes a formula that overflows.
        workspace = Workspace.allocate(program.macros, options, max_nodes, headroom=0)
        found = _Encoder(
            DeviceLoop(device, _encode_one, workspace), no_cse, len(workspace.scheduled.codes)
        )
        _encoders.put(key, found)
    return found


def _upload_cse(device: Device, cse: CommonSubexpressions) -> Any:
    return map_leaves(lambda x: to_device(device, x) if np.ndim(x) else x, cse)


def _encode_one(
    formula: int,
    workspace: Workspace,
    source: Nodes,
    cse: CommonSubexpressions,
    target: BytecodeBuffer,
    outputs: Any,
) -> bool:
    """Encode one formula on one GPU thread; return False to leave it to the host."""
    reset(workspace.simplifier.graph)
    nodes = source.starts[formula], source.starts[formula + 1]
    encoded, _ = encode_into(source, nodes, workspace, cse, target, outputs, formula)
    return encoded
