"""Encodes a large population on the GPU, with the host's passes and a thread for each formula."""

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
from ptxexpr.jit.translator import map_leaves
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions
from ptxexpr.passes.emit_bytecode import MAX_WORDS_PER_NODE, Target
from ptxexpr.passes.inline import Macros
from ptxexpr.passes.pipeline import EncodeOptions, Encoding, Workspace, encode_into
from ptxexpr.passes.pipeline import encode as encode_here
from ptxexpr.passes.value_numbering import reset
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View

_INT32, _INT64, _DOUBLE, _BOOL = map(np.dtype, (np.int32, np.int64, np.float64, np.bool_))
# What the host is told, in int32: whether it failed, `Target.tally`, and `Target.codes`.
_TALLY, _CODES = 1, 3
_REPORT = _CODES + -(-len(ARITY) // _INT32.itemsize)


class _Kept(NamedTuple):
    """A search needs the same few of these all along."""

    loop: DeviceLoop
    no_commons: Any
    room: int  # in nodes, for a simplified formula


_loops: FifoCache[tuple[object, ...], _Kept] = FifoCache(32)


def encode(device: Device, program: Program, recipe: EncodeOptions) -> Encoding | None:
    """None if the host is to do it: for few formulas, or for ones that grow unusually much."""
    longest = program.longest()
    if not goes_to_gpu(recipe.growth * program.size, recipe.growth * longest):
        return None
    try:
        with device:
            return _encode(device, program, recipe, longest)
    except OutOfMemoryError:
        return None


def _encode(
    device: Device, program: Program, recipe: EncodeOptions, longest: int, min_words: int = 0
) -> Encoding | None:
    count, width = len(program), recipe.wrt.width if recipe.wrt else 0
    # At most every other node of a tree is a macro of several operands.
    written_out = (Macros.of(program.macros).longest + 1) // 2
    loop, commons, room = _loop(device, program, recipe, written_out * round_up(longest))
    if (most := MAX_WORDS_PER_NODE * count * (room + 1)) >= 2**31:
        return None
    if recipe.commons.columns:
        commons = _placed(device, recipe.commons)

    # Formulas seldom grow as much on average as there is room for one to.
    growth = (written_out * recipe.growth + 1) // 2
    size = min(max(MAX_WORDS_PER_NODE * (growth * program.size + count), min_words), most)
    shapes = (size, 2), (count, width), (count, 2), (_REPORT,)
    forms = zip(shapes, (_INT32, _INT32, _INT64, _INT32), strict=True)
    words, outputs, spans, report = allocate_together(device, *forms)
    clear(device, spans)  # so that a formula which is left undone has none
    if width:
        clear(device, outputs)
    clear(device, report)
    target = (
        words,
        words.part(0, _DOUBLE, size),
        spans,
        report.part(_CODES, _BOOL, len(ARITY)),
        report.part(_TALLY, _INT32, _CODES - _TALLY),
    )
    nodes = nodes_on(device, program)  # held until the download, as the program may lose them
    loop.queue(count, report, nodes, commons, Target._make(target), outputs)
    download(device, report.address, told := np.empty(_REPORT, _INT32))
    failed, used, slots = told[:_CODES].tolist()
    if used > size:  # `used` also counts the words that did not fit, so one more run is enough
        return _encode(device, program, recipe, longest, 2 * used)
    code = Bytecode(words, spans, told[_CODES:].view(np.bool_)[: len(ARITY)], slots)
    if failed:
        return _finish(device, program, recipe, code, outputs, used)
    return Encoding(code, to_host(device, outputs))


def _finish(
    device: Device,
    program: Program,
    recipe: EncodeOptions,
    code: Bytecode,
    outputs: View,
    used: int,
) -> Encoding | None:
    """The host does the formulas that need its math library, a new power or more room."""
    spans = to_host(device, code.spans)
    left = np.flatnonzero(spans[:, 1] == 0)
    rest, rest_outputs = encode_here(program.take(left), recipe)
    if used + len(rest.words) > code.words.shape[0]:
        return None
    spans[left] = rest.spans + used
    after = code.words.address + used * code.words.strides[0]
    upload(device, [(code.spans.address, spans), (after, rest.words)])
    device.synchronize()  # as other streams will read them
    numbers = to_host(device, outputs)
    numbers[left] = rest_outputs
    code = code._replace(codes=code.codes | rest.codes, slots=max(code.slots, rest.slots))
    return Encoding(code, numbers)


def _loop(device: Device, program: Program, recipe: EncodeOptions, longest: int) -> _Kept:
    resolver, places, wrt, _ = recipe
    key = device, program.macros, resolver.key, places, wrt, longest
    if (found := _loops.get(key)) is None:
        none = _placed(device, NO_CSE)
        # Every thread has a workspace, so keep it small. The host takes a formula that overflows.
        workspace = Workspace.allocate(program.macros, recipe, longest, headroom=0)
        found = _Kept(DeviceLoop(device, _encode_one, workspace), none, len(workspace.simple.codes))
        _loops.put(key, found)
    return found


def _placed(device: Device, commons: CommonSubexpressions) -> Any:
    return map_leaves(lambda x: to_device(device, x) if np.ndim(x) else x, commons)


def _encode_one(
    formula: int,
    workspace: Workspace,
    source: Nodes,
    commons: CommonSubexpressions,
    target: Target,
    outputs: Any,
) -> bool:
    reset(workspace.simplification.graph)
    nodes = source.starts[formula], source.starts[formula + 1]
    fits, has_powers = encode_into(source, nodes, workspace, commons, target, outputs, formula)
    if not has_powers:
        target.spans[formula, 1] = 0
    return fits and has_powers
