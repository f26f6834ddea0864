"""Sums a block's products for a Gram matrix, in native functions that the kernel calls by address.

The triangle is cut into square tiles. One pass over the rows sums a tile in registers, and widens
the derivatives as it loads them. A tile's size depends on the processor, and changes no bit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from ptxexpr.backends.cpu.block_functions import Block
from ptxexpr.backends.cpu.vectors import element, load_wide, merge_into, store
from ptxexpr.jit import linker
from ptxexpr.jit.compiler import compile_emitted
from ptxexpr.jit.vector_machine import LlvmMachine
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, Format, Real, fma

_WORD = ir.IntType(64)
_SUM_BYTES = 64  # of the vector in which each product is summed

# The two factors of each product on a vector of rows, by its row and column in the matrix.
_Products: TypeAlias = dict[tuple[Any, Any], tuple[Real, Real]]


class _Tile(NamedTuple):
    """The arguments of the function from `tiles`."""

    rows: Any
    sums: Any  # the address of the packed triangle
    width: Any  # the number of derivatives
    top: Any  # the tile's first row and column
    left: Any
    derivatives: Any  # the address of their blocks' addresses
    extras: Any  # as the function from `extra_columns` leaves them
    weights: Any  # of the products of two derivatives
    weight_step: Any


def tile_size() -> int:
    """Return the side of the largest tile whose sums fit in the vector registers."""
    return 4 if "+avx512f" in linker.host()[2] else 2


@functools.cache
def extra_columns(gram: Gram, fmt: Format) -> int:
    """Return the address of a function that fills `out` with weighted float64 (columns, rows).

    For a `Gram.loss` they are its slopes and its curvatures. The function takes a `Block`, the
    address of the sums and the number of derivatives, and adds to the sums that have none.
    """

    def emit(b: Any, *arguments: Any) -> None:
        block, (sums, width) = Block(*arguments[:-2]), arguments[-2:]
        machine = LlvmMachine(b, FLOAT64)
        setting, *line = block.numbers(machine, b)
        vectors = b.udiv(block.rows, _WORD(machine.lanes))
        places = [b.add(width, _WORD(i)) for i in range(gram.count)]
        rows = places if gram.whole else [_WORD(0)]

        def products(i: Any) -> _Products:
            own = gram.columns(*block.pair(machine, b, fmt, i), setting, line)
            weight = load_wide(machine, b, FLOAT64, (block.weights, block.weight_step), i)
            weighted = [weight * column for column in (own[::2] if gram.loss else own)]
            for index, column in enumerate(weighted):
                store(b, column.handle, block.out, b.add(i, b.mul(vectors, _WORD(index))))
            if gram.loss:
                return {(width, width): (weight, own[1])}
            return {
                (row, places[j]): (weighted[k], own[j])
                for k, row in enumerate(rows)
                for j in range(k + 1)
            }

        _add_products(b, machine, block.rows, sums, products)

    return compile_emitted(emit, [*Block.types(), _WORD, _WORD])


@functools.cache
def tiles(extras: int, fmt: Format, size: int) -> int:
    """Return the address of a function that adds to one `_Tile`.

    A tile on the diagonal also takes its derivatives' products with so many extra columns.
    """

    def emit(b: Any, *arguments: Any) -> None:
        tile, machine = _Tile(*arguments), LlvmMachine(b, FLOAT64, _SUM_BYTES)
        below = b.sub(tile.width, tile.top)
        height = b.select(b.icmp_signed("<", below, _WORD(size)), below, _WORD(size))
        is_inner = b.icmp_signed("<", tile.left, tile.top)
        with machine.switch(b.select(is_inner, b.neg(height), height)) as case:
            for count in range(1, size + 1):
                with case(count):
                    _add_tile(b, machine, fmt, tile, count, 0, extras)
                with case(-count):
                    _add_tile(b, machine, fmt, tile, count, size, 0)

    return compile_emitted(emit, [_WORD] * len(_Tile._fields))


def _add_tile(
    b: Any, machine: LlvmMachine, fmt: Format, tile: _Tile, height: int, breadth: int, extras: int
) -> None:
    """Emit one shape of tile. With no `breadth`, it is on the diagonal."""

    def following(first: Any, count: int) -> Sequence[Any]:
        return [b.add(first, _WORD(i)) for i in range(count)]

    rows, columns = following(tile.top, height), following(tile.left, breadth)
    blocks = {i: b.load(element(b, tile.derivatives, _WORD, i)) for i in (*rows, *columns)}
    extra_blocks = {
        row: b.add(tile.extras, b.mul(tile.rows, _WORD(8 * k)))
        for k, row in enumerate(following(tile.width, extras))
    }

    def products(i: Any) -> _Products:
        weight = load_wide(machine, b, FLOAT64, (tile.weights, tile.weight_step), i)
        own = {j: load_wide(machine, b, fmt, (block, _WORD(1)), i) for j, block in blocks.items()}
        found = _Products()
        for k, row in enumerate(rows):
            weighted = own[row] * weight
            found |= {(row, j): (weighted, own[j]) for j in columns or rows[: k + 1]}
        for row, block in extra_blocks.items():
            extra = load_wide(machine, b, FLOAT64, (block, _WORD(1)), i)
            found |= {(row, j): (extra, own[j]) for j in rows}
        return found

    _add_products(b, machine, tile.rows, tile.sums, products)


def _add_products(
    b: Any, machine: LlvmMachine, rows: Any, sums: Any, products: Callable[[Any], _Products]
) -> None:
    """Emit a loop that sums the `products` of each vector, and add those to a packed triangle."""
    before, totals = b.block, {}
    with machine.loop(b.udiv(rows, _WORD(machine.lanes))) as i:
        for place, factors in products(i).items():
            with b.goto_entry_block():
                totals[place] = total = b.alloca(machine.vector)
            with b.goto_block(before):
                b.store(machine.constant(0), total)
            b.store(fma(*factors, Real(machine, b.load(total))).handle, total)
    for (row, column), total in totals.items():
        start = b.lshr(b.mul(row, b.add(row, _WORD(1))), _WORD(1))
        merge_into(b, L2, b.load(total), element(b, sums, machine.real, b.add(start, column)))
