"""The interpreter's program counter, over a page of decoded words in shared memory.

A warp decodes a word on each thread, and then runs the page on tile after tile. So a handler finds
its operands ready: a column's and a slot's as offsets, and a scalar's as its value in the dtype.
"""

from typing import NamedTuple

from ptxexpr.ir.bytecode import COLUMN, FETCH, HEAD, KIND_BITS, SCALAR, SHARED_SLOT
from ptxexpr.ir.program import MAX_ARITY
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.tile_loop import Frame
from ptxexpr.ptx.types import S32, U32, U64, Value, immediate

PAGE_BYTES = 1024
_WORD_BYTES = 8
_LONGEST = 1 + MAX_ARITY  # of an instruction, in words


class Word(NamedTuple):
    opcode: Value  # or the operand's kind, in a word that follows an instruction's first
    operand: Value


class Pages:
    def __init__(self, frame: Frame, page: Value, slot_bytes: int) -> None:
        self._frame, self._k, self._page, self._slot_bytes = frame, frame.k, page, slot_bytes
        self._half = frame.machine.word  # of a decoded word
        self._size = 2 * self._half.size
        self._words = PAGE_BYTES // self._size
        self._counter = frame.k.register(page.type)
        self._next = Word(frame.k.register(U32), frame.k.register(self._half))
        self.opcode = self._next.opcode

    def begin(self, formula: Value) -> None:
        self._formula, self._first = formula, self._k.variable(immediate(U32, 1))

    def rewind(self) -> None:
        k = self._k
        self._set(Word(immediate(U32, FETCH), immediate(self._half, 0)))
        with k.when(k.compare("eq", self._first, 0)):
            self._jump(self._page)

    def take(self, count: int) -> list[Word]:
        """The words of the instruction in hand. The next one's first is fetched meanwhile."""
        k = self._k
        words = [Word(*map(k.variable, self._next))]
        words += (self._load(number) for number in range(1, count))
        self._jump(k.element(self._counter, immediate(U32, count), self._size))
        return words

    def fetch(self) -> None:
        """The handler of FETCH, whose operand is the first word of the page to decode."""
        k, first = self._k, self._first
        k.assign(first, k.cvt(U32, self._next.operand))
        k.synchronize_warp()
        span = k.element(k.param("spans"), self._formula, 2 * U64.size)
        start, stop = k.load_vector(U64, 2, span)
        self._start = k.index(k.param("words"), start, _WORD_BYTES)
        count = k.min(k.sub(k.cvt(U32, k.sub(stop, start)), first), self._words)
        with k.loop(self._frame.lane, count, WARP, unroll=False) as place:
            opcode, operand = self._decode(k.add(first, place), place)
            k.store(k.element(self._page, place, self._size), k.cvt(self._half, opcode), operand)
        k.synchronize_warp()
        self._jump(self._page)

    def _decode(self, number: Value, place: Value) -> Word:
        k, frame = self._k, self._frame
        head, given = k.load_vector(U32, 2, k.element(self._start, number, _WORD_BYTES))
        opcode, kind = k.shift("shr", head, KIND_BITS), k.logic("and", head, HEAD - 1)
        scale = k.select(k.compare("eq", kind, COLUMN), k.param("pitch"), immediate(U32, 1))
        scale = k.select(
            k.compare("ge", kind, SHARED_SLOT), immediate(U32, self._slot_bytes), scale
        )
        operand = k.variable(k.cvt(self._half, k.mul(given, scale)))
        with k.when(k.compare("eq", kind, SCALAR)):
            index = k.cvt(S32, given)
            base = k.select(k.compare("lt", index, 0), self._start, frame.parameters())
            value = frame.scalar(k.element(base, index, _WORD_BYTES))
            k.assign(operand, k.bitcast(self._half, value))
        # An instruction is left for the next page unless the one after it begins in this one.
        begins = k.compare("ne", opcode, 0)
        late = k.logic("and", begins, k.compare("ge", place, self._words - _LONGEST))
        return Word(
            k.select(late, immediate(U32, FETCH), k.select(begins, opcode, kind)),
            k.select(late, k.cvt(self._half, number), operand),
        )

    def _jump(self, address: Value) -> None:
        self._k.assign(self._counter, address)
        self._set(self._load(0))

    def _load(self, ahead: int) -> Word:
        k = self._k
        opcode, operand = k.load_vector(self._half, 2, self._counter, ahead * self._size)
        return Word(k.cvt(U32, opcode), operand)

    def _set(self, word: Word) -> None:
        for variable, value in zip(self._next, word, strict=True):
            self._k.assign(variable, value)
