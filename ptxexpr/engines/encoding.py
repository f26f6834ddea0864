"""Encodes a large population on the GPU, with the host's passes and a thread for each formula."""

from typing import Any

import numpy as np

from ptxexpr.cuda.copies import download, to_device, to_host
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate, zeros
from ptxexpr.engines.loops import DeviceLoop
from ptxexpr.engines.reading import is_large, nodes_on
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.ir import ARITY, Nodes, Program
from ptxexpr.passes.assemble import MOST_WORDS, Target
from ptxexpr.passes.bytecode import Bytecode
from ptxexpr.passes.commons import NO_COMMONS, Commons
from ptxexpr.passes.encode import Bench, Encoding, Recipe, encode_into
from ptxexpr.passes.expand import Macros
from ptxexpr.passes.graph import reset
from ptxexpr.passes.simplify import known_powers
from ptxexpr.ptx.python import map_leaves
from ptxexpr.recent import Recent

THREADS = 4
_INT32, _INT64, _DOUBLE, _BOOL = map(np.dtype, (np.int32, np.int64, np.float64, np.bool_))
# What the host is told, in int64: whether it failed, `Target.tally`, and `Target.codes`.
_TALLY, _CODES = 1, 3
_REPORT = _CODES + -(-len(ARITY) // _INT64.itemsize)

_loops: Recent[tuple[object, ...], tuple[DeviceLoop, Any]] = Recent(32)


def encode(device: Device, program: Program, recipe: Recipe) -> Encoding | None:
    """None if the host is to do it: for few formulas, or for one that needs the host's math
    library, a power that is new, or unusually much room."""
    longest = program.longest()
    if not is_large(recipe.growth * program.size, recipe.growth * longest):
        return None
    try:
        with device:
            return _encode(device, program, recipe, longest)
    except OutOfMemoryError:
        return None


def _encode(device: Device, program: Program, recipe: Recipe, longest: int) -> Encoding | None:
    count, width = len(program), recipe.wrt.width if recipe.wrt else 0
    # At most every other node of a tree is a macro of several operands.
    growth = (Macros.of(program.macros).longest + 1) // 2
    loop, commons = _loop(device, program, recipe, growth * (longest + -longest % 16))
    if recipe.commons is not NO_COMMONS:
        commons = _placed(device, recipe.commons)

    # Formulas seldom grow as much on average as there is room for one to.
    growth = (growth * recipe.growth + 1) // 2 + bool(known_powers())
    words = allocate(device, (MOST_WORDS * (growth * program.size + count), 2), _INT32)
    spans, report = allocate(device, (count, 2), _INT64), zeros(device, (_REPORT,), _INT64)
    outputs = allocate(device, (count, width), _INT32) if width else spans._replace(dtype=_INT32)
    target = (
        words,
        words.part(0, _DOUBLE, words.shape[0]),
        spans,
        report.part(_CODES, _BOOL, len(ARITY)),
        report.part(_TALLY, _INT64, _CODES - _TALLY),
    )
    loop.queue(count, report, nodes_on(device, program), commons, Target._make(target), outputs)
    download(device, report.address, told := np.empty(_REPORT, _INT64))
    failed, _, slots = told[:_CODES].tolist()
    if failed:
        return None
    code = Bytecode(words, spans, told[_CODES:].view(np.bool_)[: len(ARITY)], slots)
    return Encoding(code, to_host(device, outputs) if width else np.empty((count, 0), _INT32))


def _loop(device: Device, program: Program, recipe: Recipe, longest: int) -> tuple[DeviceLoop, Any]:
    """With what stands for no common subexpressions. A search needs the same few all along."""
    resolver, places, wrt, _ = recipe
    key = device, program.macros, resolver.key, places, wrt, longest, known_powers()
    if (found := _loops.get(key)) is None:
        none, bench = _placed(device, NO_COMMONS), Bench.room_for(program.macros, recipe, longest)
        _loops.put(key, found := (DeviceLoop(device, _encode_one, THREADS, bench), none))
    return found


def _placed(device: Device, commons: Commons) -> Any:
    return map_leaves(lambda x: to_device(device, x) if np.ndim(x) else x, commons)


def _encode_one(
    formula: int, bench: Bench, source: Nodes, commons: Commons, target: Target, outputs: Any
) -> bool:
    reset(bench.simplification.graph)
    nodes = source.starts[formula], source.starts[formula + 1]
    fits, has_powers = encode_into(source, nodes, bench, commons, target, outputs, formula)
    return fits and has_powers
