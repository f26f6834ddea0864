"""Source to bytecode: every pass in turn, and for a large population on several threads."""

from collections.abc import Sequence
from functools import partial

from ptxexpr.ir import Nodes, Program, shares
from ptxexpr.jit.loops import Loop
from ptxexpr.jit.threads import spread
from ptxexpr.passes.bytecode import Assembly, Bytecode, assemble, assemble_into
from ptxexpr.passes.expand import expand
from ptxexpr.passes.resolve import Resolution, Resolver, resolve_into
from ptxexpr.passes.simplify import Simplification, simplify, simplify_into


def simplified(source: Program, resolver: Resolver) -> Program:
    return simplify(resolver(expand(source)))


def encode(source: Program, resolver: Resolver, places: Sequence[int]) -> Bytecode:
    """`places` are the variables' columns."""
    parts = [source.between(*share) for share in shares(source.nodes.starts)]
    return Bytecode.join(spread(partial(_encode_part, resolver, places), parts))


def _encode_part(resolver: Resolver, places: Sequence[int], source: Program) -> Bytecode:
    """In one loop, as each return from one makes a thread queue for the GIL."""
    part = expand(source)
    simplification = Simplification.room_for(part)
    assembly = Assembly.room_for(len(simplification.out.codes), len(part), places)
    size, slots = _encode.over(part.size)(
        part.nodes, resolver.room_for(part), simplification, assembly
    )
    if size and not simplification.lacks_powers():
        return assembly.finish(size, slots)
    return assemble(simplified(part, resolver), places)


@Loop
def _encode(
    nodes: Nodes, resolution: Resolution, simplification: Simplification, assembly: Assembly
) -> tuple[int, int]:
    """As `assemble_into`; or no words, if there was no room."""
    resolve_into(nodes, resolution)
    if not simplify_into(resolution.out, simplification):
        return 0, 0
    return assemble_into(simplification.out, assembly)
