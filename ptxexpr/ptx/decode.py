"""The interpreter's program counter, over a page of decoded words in shared memory.

A warp decodes one word on each thread, and then runs the page on tile after tile. So a handler
finds its operands ready: a column or a slot as an offset, and a scalar as its value in the dtype.
"""

from typing import NamedTuple

from ptxexpr.ir.bytecode import COLUMN, FETCH, KIND_BITS, OPCODE_STRIDE, SCALAR, SHARED_SLOT
from ptxexpr.ir.program import MAX_ARITY
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.tile_loop import TileLoop
from ptxexpr.ptx.types import S32, U32, U64, Value, immediate

PAGE_BYTES = 1024
_WORD_BYTES = 8  # before decoding
_MAX_INSTRUCTION_WORDS = 1 + MAX_ARITY


class Word(NamedTuple):
    """Holds the two fields of a decoded word."""

    opcode: Value  # or the operand's kind, in a word that follows an instruction's first
    operand: Value


class Decoder:
    """Emits the fetching and decoding of one warp's bytecode."""

    def __init__(self, loop: TileLoop, page: Value, slot_bytes: int) -> None:
        self._loop, self._k, self._page, self._slot_bytes = loop, loop.k, page, slot_bytes
        self._field = loop.machine.word  # the type of each of a decoded word's fields
        self._decoded_bytes = 2 * self._field.size
        self._page_words = PAGE_BYTES // self._decoded_bytes
        self._program_counter = loop.k.register(page.type)
        self._next = Word(loop.k.register(U32), loop.k.register(self._field))
        self.opcode = self._next.opcode

    def begin(self, formula: Value) -> None:
        """Start a formula, none of which is decoded yet."""
        self._formula = formula
        # The index of the page's first word. Any but 0 makes `rewind` decode the first page.
        self._first = self._k.variable(immediate(U32, 1))

    def rewind(self) -> None:
        """Go to the first instruction, by way of FETCH unless its page is still decoded."""
        k = self._k
        self._set(Word(immediate(U32, FETCH), immediate(self._field, 0)))
        with k.when(k.compare("eq", self._first, 0)):
            self._jump(self._page)

    def advance(self, count: int) -> list[Word]:
        """Return the current instruction's `count` words, and prefetch the next one's first."""
        k = self._k
        words = [Word(*map(k.variable, self._next))]
        words += (self._load(index) for index in range(1, count))
        self._jump(k.element(self._program_counter, immediate(U32, count), self._decoded_bytes))
        return words

    def fetch_page(self) -> None:
        """Emit the handler of FETCH, whose operand is the index of the new page's first word."""
        k, first = self._k, self._first
        k.assign(first, k.cvt(U32, self._next.operand))
        k.synchronize_warp()
        span = k.element(k.param("spans"), self._formula, 2 * U64.size)
        start, stop = k.load_vector(U64, 2, span)
        self._start = k.index(k.param("words"), start, _WORD_BYTES)
        count = k.min(k.sub(k.cvt(U32, k.sub(stop, start)), first), self._page_words)
        with k.loop(self._loop.lane, count, WARP, unroll=False) as position:
            opcode, operand = self._decode(k.add(first, position), position)
            address = k.element(self._page, position, self._decoded_bytes)
            k.store(address, k.cvt(self._field, opcode), operand)
        k.synchronize_warp()
        self._jump(self._page)

    def _decode(self, index: Value, position: Value) -> Word:
        """Decode the formula's word at `index`, which goes to `position` in the page."""
        k, loop = self._k, self._loop
        head, encoded = k.load_vector(U32, 2, k.element(self._start, index, _WORD_BYTES))
        opcode, kind = k.shift("shr", head, KIND_BITS), k.logic("and", head, OPCODE_STRIDE - 1)
        scale = k.select(k.compare("eq", kind, COLUMN), k.param("pitch"), immediate(U32, 1))
        scale = k.select(
            k.compare("ge", kind, SHARED_SLOT), immediate(U32, self._slot_bytes), scale
        )
        operand = k.variable(k.cvt(self._field, k.mul(encoded, scale)))
        with k.when(k.compare("eq", kind, SCALAR)):
            scalar = k.cvt(S32, encoded)
            base = k.select(k.compare("lt", scalar, 0), self._start, loop.parameters_address())
            value = loop.load_scalar(k.element(base, scalar, _WORD_BYTES))
            k.assign(operand, k.bitcast(self._field, value))
        # An instruction is left for the next page unless the one after it begins in this one.
        is_first = k.compare("ne", opcode, 0)
        is_near_end = k.compare("ge", position, self._page_words - _MAX_INSTRUCTION_WORDS)
        is_deferred = k.logic("and", is_first, is_near_end)
        return Word(
            k.select(is_deferred, immediate(U32, FETCH), k.select(is_first, opcode, kind)),
            k.select(is_deferred, k.cvt(self._field, index), operand),
        )

    def _jump(self, address: Value) -> None:
        self._k.assign(self._program_counter, address)
        self._set(self._load(0))

    def _load(self, ahead: int) -> Word:
        k, offset = self._k, ahead * self._decoded_bytes
        opcode, operand = k.load_vector(self._field, 2, self._program_counter, offset)
        return Word(k.cvt(U32, opcode), operand)

    def _set(self, word: Word) -> None:
        for variable, value in zip(self._next, word, strict=True):
            self._k.assign(variable, value)
