"""Decode PTX instructions into steps, which are functions of the active threads.

libdevice is played by the host's libm, and an approximate instruction by the exact function with
its last bit set. Operand types are checked once, in decoding. No step changes an array in place,
so registers may share one.
"""

import functools
import operator

import numpy as np

from tests.emulator import libm
from tests.emulator.memory import Fault

_KINDS = {"u": "u", "b": "u", "s": "i", "f": "f"}
TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in _KINDS.items()
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}


def _fma(a, b, c):
    return libm.apply("fma" if a.itemsize == 8 else "fmaf", a, b, c)


def _approximate(function):
    def flushed(x):
        return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x)

    def instruction(x):
        exact = flushed(function(flushed(x).astype(np.float64)).astype(np.float32))
        rough = np.isfinite(exact) & (exact != 0)
        return np.where(rough, (exact.view(np.uint32) | 1).view(np.float32), exact)

    return instruction


# Instructions whose operands and result all have the instruction's type. There is no plain
# `add.f32` or `mul.f32` on purpose: ptxas may fuse those.
_FLOAT = {
    "add.rn": np.add,
    "sub.rn": np.subtract,
    "mul.rn": np.multiply,
    "div.rn": np.divide,
    "fma.rn": _fma,
    "sqrt.rn": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "mov": lambda x: x,
    "rcp.approx.ftz": _approximate(np.reciprocal),
    "sqrt.approx.ftz": _approximate(np.sqrt),
    "rsqrt.approx.ftz": _approximate(lambda x: 1 / np.sqrt(x)),
    "sin.approx.ftz": _approximate(np.sin),
    "cos.approx.ftz": _approximate(np.cos),
    "ex2.approx.ftz": _approximate(np.exp2),
    "lg2.approx.ftz": _approximate(np.log2),
}
_INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": np.floor_divide,
    "min": np.minimum,
    "rem": np.remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "mov": lambda x: x,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": np.not_equal,
}
_ATOMIC = {"add": lambda old, x: old + x, "inc": lambda old, last: (old + 1) * (old < last)}
_CONVERSIONS = {
    "": lambda x: x,
    "rn": lambda x: x,
    "rmi": np.floor,
    "rpi": np.ceil,
    "rzi": np.trunc,
}
_REDUCTIONS = {"red.global.max": np.maximum, "red.global.add": np.add}
_PRED, _U32, _U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]


class Decoder:
    """Decodes the instructions of one `Program`."""

    def __init__(self, program):
        self.program = program

    def step(self, opcode, operands):
        """Return the step for an instruction that is not a branch."""
        name, _, suffix = opcode.rpartition(".")
        target, *sources = operands
        if opcode == "call":
            return self._call(*operands)
        if opcode == "bar.warp.sync" and target != "0xffffffff":
            return lambda active: None  # a few threads that run in step, which they do here anyway
        if opcode == "bar.warp.sync":
            return lambda active: active.check_whole_warps(target)
        dtype = TYPES[suffix]
        if name.startswith(("ld.", "st.")) and name != "ld.param":
            return self._access(name, dtype, operands)
        if combine := _REDUCTIONS.get(name):
            return self._reduce(combine, target, dtype, *sources)
        if opcode == "mov.b64" and len(operands) == 3:
            return self._repack(*operands)
        if name == "ld.param":
            return self._assign(target, dtype, self._parameter(sources[0][1:-1], dtype))
        if name.startswith("atom.global."):
            return self._assign(target, dtype, self._atomic(name, dtype, *sources))
        if name.startswith(("shfl.", "vote.")):
            return self._assign(target, dtype, self._across_warp(name, dtype, *sources))
        function, result, types = _operation(name, dtype)
        reads = [self.reader(source, each) for source, each in zip(sources, types, strict=False)]
        return self._assign(target, result, _applied(function, reads))

    def reader(self, operand, dtype):
        """Return a function that gives an operand's value in each active thread."""
        if operand.startswith("%"):
            _check_width(declared := self.program.registers[operand], dtype)
            if declared == dtype:
                return operator.itemgetter(operand)
            return lambda active: active[operand].view(dtype)
        if operand[:2] in ("0f", "0d"):
            value = np.array(int(operand[2:], 16), f"u{len(operand[2:]) // 2}")
            _check_width(value.dtype, dtype)
        else:
            assert dtype.kind in "iu"
            named = operand in self.program.arrays or operand in self.program.tables_of_bytes
            value = np.full((), 0 if named else int(operand, 0), dtype)
        endless = np.ndarray(2**31, dtype, value.tobytes(), strides=0)
        return lambda active: endless[: active.count]

    def _assign(self, register, dtype, compute):
        _check_width(dtype, declared := self.program.registers[register])

        def assign(active):
            active[register] = compute(active)

        def reinterpret(active):
            active[register] = compute(active).view(declared)

        return assign if declared == dtype else reinterpret

    def _assign_columns(self, registers, dtype, compute):
        declared = [self.program.registers[register] for register in registers]
        for each in declared:
            _check_width(dtype, each)

        def step(active):
            columns = compute(active).view(dtype).T
            for register, each, values in zip(registers, declared, columns, strict=True):
                active[register] = values.view(each)

        return step

    def _columns(self, registers, dtype):
        """Return a function that gives the registers' bytes, as (threads, bytes)."""
        reads = [self.reader(register, dtype) for register in registers]
        return lambda active: np.array([read(active) for read in reads]).T.copy().view(np.uint8)

    def _parameter(self, name, dtype):
        offset, size = self.program.parameters[name]

        def compute(active):
            [value] = np.frombuffer(active.grid.arguments[offset : offset + size], dtype)
            return np.full(active.count, value)

        return compute

    def _across_warp(self, name, dtype, source, *rest):
        read = self.reader(source, dtype)
        assert name != "shfl.sync.bfly" or rest[1] == "31"
        exchange = {
            "shfl.sync.bfly": lambda x: x[np.arange(len(x)) ^ int(rest[0])],
            "shfl.sync.idx": lambda x: x[int(rest[0]) :: 32].repeat(32),
            "vote.sync.any": lambda x: x.reshape(-1, 32).any(1).repeat(32),
        }[name]

        def compute(active):
            active.check_whole_warps(rest[-1])
            return exchange(read(active))

        return compute

    def _reduce(self, combine, address, dtype, source):
        locate, read = self._locator("global", address, dtype.itemsize), self.reader(source, dtype)

        def step(active):
            memory, addresses = locate(active)
            addresses, owners = np.unique(addresses, return_inverse=True)
            held = memory.load(addresses, dtype.itemsize).view(dtype)
            combine.at(held[:, 0], owners, read(active))
            memory.store(addresses, held.view(np.uint8))

        return step

    def _atomic(self, name, dtype, address, source):
        """Decode an atomic operation, in which the threads go from the last, as a GPU's may."""
        locate, read = self._locator("global", address, dtype.itemsize), self.reader(source, dtype)
        update = _ATOMIC[name.rpartition(".")[2]]

        def compute(active):
            memory, addresses = locate(active)
            addresses = np.unique(addresses)
            [values] = memory.load(addresses, dtype.itemsize).view(dtype).tolist()
            for operand in read(active).tolist()[::-1]:
                values.append(update(values[-1], operand))
            memory.store(addresses, np.array([values[-1:]], dtype).view(np.uint8))
            return np.array(values[-2::-1], dtype)

        return compute

    def _repack(self, *registers):
        """Decode a move between a 64-bit register and two halves."""
        if self.program.registers[registers[0]].itemsize == 8:
            return self._assign_columns(registers[:1], _U64, self._columns(registers[1:], _U32))
        return self._assign_columns(registers[:2], _U32, self._columns(registers[2:], _U64))

    def _call(self, target, symbol, *sources):
        assert symbol in self.program.imports
        _, name, suffix = symbol.split("_")
        dtype = TYPES[suffix]

        def function(*operands):
            return libm.apply(name, *(x.astype(np.float64) for x in operands)).astype(dtype)

        reads = [self.reader(source, dtype) for source in sources]
        return self._assign(target, dtype, _applied(function, reads))

    def _access(self, name, dtype, operands):
        loading = name.startswith("ld")
        address, *registers = [operands[-1], *operands[:-1]] if loading else operands
        assert len(registers) == (int(name[-1]) if name[-1].isdigit() else 1)
        space, size = name.split(".")[1], len(registers) * dtype.itemsize
        if space == "const":
            [table] = self.program.tables_of_bytes.values()
            index = self.reader(address[1:-1], _U32)
            return self._assign(*registers, table.dtype, lambda active: table[index(active)])
        locate = self._locator(space, address, size)

        def load(active):
            memory, addresses = locate(active)
            return memory.load(addresses, size)

        def store(active):
            memory, addresses = locate(active)
            memory.store(addresses, data(active))

        if loading:
            return self._assign_columns(registers, dtype, load)
        data = self._columns(registers, dtype)
        return store

    def _locator(self, space, address, size):
        """Return a function that gives the memory and the addresses of an access."""
        base, _, offset = address[1:-1].partition("+")
        offset = np.array([offset or 0], _U64)
        if space == "global" and base not in self.program.addresses:
            raise Fault(f"{base} did not come from cvta.to.global")
        read = self.reader(base, _U64 if space == "global" else _U32)
        if space == "global":
            return lambda active: (active.grid.memory, read(active) + offset)

        def locate(active):
            memory, firsts, room = active.grid.spaces[space]
            offsets = read(active) + offset
            if int(offsets.max()) + size > room:
                raise Fault(f"an access outside the {space} array")
            return memory, firsts[active.threads] + offsets

        return locate


@functools.cache
def _operation(name, dtype):
    """Return the function of an instruction on registers, its result's type and its operands'."""
    if name == "cvta.to.global":
        return (lambda x: x), dtype, [dtype]
    if name == "mad.wide":
        wide = np.dtype(f"{dtype.kind}8")
        return (lambda a, b, c: a.astype(wide) * b.astype(wide) + c), wide, [dtype, dtype, wide]
    if name in ("shl", "shr"):
        return (lambda x, count: _INTEGER[name](x, count.astype(dtype))), dtype, [dtype, _U32]
    if name.startswith("setp."):
        return _COMPARISONS[name[5:]], _PRED, [dtype, dtype]
    if name == "selp":
        return (lambda yes, no, flag: np.where(flag, yes, no)), dtype, [dtype, dtype, _PRED]
    if name.startswith("cvt."):
        *rounding, to = name.split(".")[1:]
        convert = _CONVERSIONS["".join(rounding)]
        return (lambda x: convert(x).astype(TYPES[to])), TYPES[to], [dtype]
    return (_FLOAT if dtype.kind == "f" else _INTEGER)[name], dtype, [dtype] * 3


def _applied(function, reads):
    match reads:
        case [a]:
            return lambda active: function(a(active))
        case [a, b]:
            return lambda active: function(a(active), b(active))
    a, b, c = reads
    return lambda active: function(a(active), b(active), c(active))


def _check_width(given, wanted):
    if given.itemsize != wanted.itemsize or (given.kind == "b") != (wanted.kind == "b"):
        raise Fault(f"a {given} operand where the instruction takes {wanted}")
