"""Runs the subset of PTX that ptxexpr emits, from its text, on all threads at once.

It shares no code with the package. Threads that diverge wait at their own instruction, and the
ones that are furthest behind always go next. libdevice is played by the host's libm, and an
approximate instruction by the exact function with its last bit set.
"""

import ctypes
import ctypes.util
import functools
import re

import numpy as np

from tests.emulator.memory import Fault, Memory

_KINDS = {"u": "u", "b": "u", "s": "i", "f": "f"}
_TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in _KINDS.items()
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


@functools.cache
def _libm(name, arity):
    real = ctypes.c_double
    function = ctypes.CFUNCTYPE(real, *[real] * arity)((name, _LIBM))
    return np.frompyfunc(function, arity, 1)


def _fma(a, b, c):
    if a.dtype == np.float64:
        return _libm("fma", 3)(a, b, c)
    # The product is exact in float64. A sum that is rounded to odd there can be rounded again.
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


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


class Program:
    """A parsed module."""

    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        if ".address_size 64" not in text:
            raise Fault("the module does not have 64-bit addresses")
        self.imports = re.findall(r"\.extern \.func \(.*?\) (\w+)", text)
        self.tables_of_bytes = {
            name: np.array(data.split(", "), np.uint8)
            for name, data in re.findall(r"\.const \.b8 (\w+)\[\d+\] = \{(.*)\};", text)
        }
        assert len(self.tables_of_bytes) < 2  # as every array begins at 0 in its state space
        self.entry, header, body = re.search(
            r"\.visible \.entry (\w+)\((.*?)\)\s*(?:\.maxnreg \d+\s*)?\{(.*)\}", text, re.S
        ).groups()

        self.parameters, self.parameter_bytes = {}, 0
        for kind, name in re.findall(r"\.param \.(\w+) (\w+)", header):
            size = _TYPES[kind].itemsize
            offset = -(-self.parameter_bytes // size) * size
            self.parameters[name], self.parameter_bytes = (offset, size), offset + size

        self.registers, self.labels, self.tables, self.code = {}, {}, {}, []
        self.arrays = {}  # a name -> its size. Each is the only one of its state space.
        for line in filter(None, map(str.strip, body.splitlines())):
            if match := re.fullmatch(r"\.reg \.(\w+) (%\w+)<(\d+)>;", line):
                self.registers |= {f"{match[2]}{i}": _TYPES[match[1]] for i in range(int(match[3]))}
            elif match := re.fullmatch(r"(\S+): \.branchtargets (.*);", line):
                self.tables[match[1]] = match[2].split(", ")
            elif match := re.fullmatch(r"\.(shared|local) \.align 16 \.b8 (\w+)\[(\d+)\];", line):
                assert match[2].startswith(match[1])
                self.arrays[match[2]] = int(match[3])
            elif line == '.pragma "nounroll";':
                continue
            elif line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            else:
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.]+)(.*);", line).groups()
                self.code.append((guard, opcode, re.findall(r"[^\s,(){}]+", rest)))

    def launch(self, memory, blocks, threads, arguments):
        if len(arguments) != self.parameter_bytes or len(arguments) > 4096:
            raise Fault(f"{len(arguments)} bytes of arguments for {self.parameter_bytes}")
        with np.errstate(all="ignore"):
            _Grid(self, memory, blocks, threads, arguments).run()


class _Grid:
    def __init__(self, program, memory, blocks, threads, arguments):
        self.program, self.memory, self.arguments = program, memory, arguments
        self.size = blocks * threads
        number = np.arange(self.size, dtype=np.uint32)
        self.values = {
            "%tid.x": number % threads,
            "%ctaid.x": number // threads,
            "%ctaid.y": np.zeros_like(number),
            "%ntid.x": np.full_like(number, threads),
            "%nctaid.x": np.full_like(number, blocks),
        }
        self.addresses = set()  # the registers that derive from a cvta.to.global
        self.active = number
        # For each state space: its memory, and where each thread's array begins in it.
        self.spaces = {}
        for name, size in program.arrays.items():
            space = name.rstrip("0123456789")
            owners = (number // threads if space == "shared" else number).astype(np.uint64)
            own = Memory(capacity=0)
            first = own.allocate(size * (int(owners[-1]) + 1))
            self.spaces[space] = own, first + owners * size, size

    def run(self):
        code, labels = self.program.code, self.program.labels
        joins = set(labels.values())
        counters = np.zeros(self.size, np.int64)
        while (at := int(counters.min())) < len(code):
            self.active = np.flatnonzero(counters == at)
            while True:
                guard, opcode, operands = code[at]
                at += 1
                if opcode in ("bra", "bra.uni", "brx.idx.uni", "ret", "trap"):
                    counters[self.active] = self._branch(guard, opcode, operands, at)
                    break
                assert guard is None
                self._execute(opcode, operands)
                if at in joins:
                    counters[self.active] = at
                    break

    def _branch(self, guard, opcode, operands, following):
        labels = self.program.labels
        if opcode == "ret":
            return len(self.program.code)
        if opcode == "trap":
            raise Fault("the kernel trapped")
        if opcode == "brx.idx.uni":
            targets = np.array([labels[label] for label in self.program.tables[operands[1]]])
            index = self._read(operands[0], _TYPES["u32"])
            if (np.diff(index) != 0)[np.diff(self.active // 32) == 0].any():
                raise Fault("a warp diverges at a uniform branch")
            return targets[index]
        if guard is None:
            return labels[operands[0]]
        taken = self._read(guard.lstrip("!"), _TYPES["pred"]) != guard.startswith("!")
        return np.where(taken, labels[operands[0]], following)

    def _execute(self, opcode, operands):
        name, _, suffix = opcode.rpartition(".")
        target, *sources = operands
        if opcode == "call":
            return self._call(*operands)
        if opcode == "bar.warp.sync" and target != "0xffffffff":
            return None  # a few threads that run in step, which they do here anyway
        if opcode == "bar.warp.sync":
            return self._check_whole_warps(target)
        dtype = _TYPES[suffix]
        if name.startswith(("ld.", "st.")) and name != "ld.param":
            return self._access(name, dtype, operands)
        if name == "red.global.max":
            return self._raise(target, dtype, *sources)
        if opcode == "mov.b64" and len(operands) == 3:
            return self._repack(*operands)
        if name == "cvta.to.global" or self.addresses.intersection(sources):
            self.addresses.add(target)

        if name == "ld.param":
            offset, size = self.program.parameters[sources[0][1:-1]]
            [value] = np.frombuffer(self.arguments[offset : offset + size], dtype)
            result = np.full(len(self.active), value)
        elif name == "cvta.to.global":
            result = self._read(sources[0], dtype)
        elif name == "mad.wide":
            wide = _TYPES[suffix[0] + "64"]
            a, b = (self._read(source, dtype).astype(wide) for source in sources[:2])
            result = a * b + self._read(sources[2], wide)
        elif name == "shfl.sync.bfly":
            assert sources[2] == "31"
            self._check_whole_warps(sources[3])
            result = self._read(sources[0], dtype)[np.arange(len(self.active)) ^ int(sources[1])]
        elif name.startswith("atom.global."):
            result = self._take_turns(name, dtype, *sources)
        elif name == "shfl.sync.idx":
            self._check_whole_warps(sources[3])
            result = self._read(sources[0], dtype)[int(sources[1]) :: 32].repeat(32)
        elif name in ("shl", "shr"):
            count = self._read(sources[1], _TYPES["u32"]).astype(dtype)
            result = _INTEGER[name](self._read(sources[0], dtype), count)
        elif name == "vote.sync.any":
            self._check_whole_warps(sources[1])
            result = self._read(sources[0], dtype).reshape(-1, 32).any(1).repeat(32)
        elif name.startswith("setp."):
            result = _COMPARISONS[name[5:]](*(self._read(source, dtype) for source in sources))
        elif name == "selp":
            flag = self._read(sources[2], _TYPES["pred"])
            result = np.where(flag, *(self._read(source, dtype) for source in sources[:2]))
        elif name.startswith("cvt."):
            *rounding, to = name.split(".")[1:]
            value = _CONVERSIONS["".join(rounding)](self._read(sources[0], dtype))
            result = value.astype(_TYPES[to])
        else:
            function = (_FLOAT if dtype.kind == "f" else _INTEGER)[name]
            result = function(*(self._read(source, dtype) for source in sources)).astype(dtype)
        return self._write(target, result)

    def _check_whole_warps(self, mask):
        if mask != "0xffffffff" or (np.bincount(self.active // 32) % 32).any():
            raise Fault("a shuffle or a barrier without its whole warp")

    def _raise(self, place, dtype, source):
        assert place[1:-1] in self.addresses
        addresses, values = self._read(place[1:-1], _TYPES["u64"]), self._read(source, dtype)
        addresses, owners = np.unique(addresses, return_inverse=True)
        held = self.memory.load(addresses, dtype.itemsize).view(dtype)
        np.maximum.at(held[:, 0], owners, values)
        self.memory.store(addresses, held.view(np.uint8))

    def _take_turns(self, name, dtype, place, source):
        """The threads go from the last, as a GPU's may."""
        assert place[1:-1] in self.addresses
        address = np.unique(self._read(place[1:-1], _TYPES["u64"]))
        [values] = self.memory.load(address, dtype.itemsize).view(dtype).tolist()
        for operand in self._read(source, dtype).tolist()[::-1]:
            values.append(_ATOMIC[name.rpartition(".")[2]](values[-1], operand))
        self.memory.store(address, np.array([values[-1:]], dtype).view(np.uint8))
        return np.array(values[-2::-1], dtype)

    def _repack(self, *registers):
        """Between a 64-bit register and two halves."""
        half, whole = _TYPES["u32"], _TYPES["u64"]
        if self.program.registers[registers[0]].itemsize == 8:
            halves = np.stack([self._read(each, half) for each in registers[1:]], axis=1)
            self._write(registers[0], halves.view(whole)[:, 0])
        else:
            halves = self._read(registers[2], whole).view(half)
            self._write(registers[0], halves[::2])
            self._write(registers[1], halves[1::2])

    def _call(self, target, symbol, *sources):
        assert symbol in self.program.imports
        _, name, suffix = symbol.split("_")
        arguments = [self._read(source, _TYPES[suffix]) for source in sources]
        result = _libm(name, len(sources))(*arguments).astype(np.float64)
        self._write(target, result.astype(_TYPES[suffix]))

    def _access(self, name, dtype, operands):
        loading = name.startswith("ld")
        place, *registers = [operands[-1], *operands[:-1]] if loading else operands
        assert len(registers) == (int(name[-1]) if name[-1].isdigit() else 1)
        base, _, offset = place[1:-1].partition("+")
        space, size = name.split(".")[1], len(registers) * dtype.itemsize
        if space == "const":
            [table] = self.program.tables_of_bytes.values()
            return self._write(*registers, table[self._read(base, _TYPES["u32"])])
        if space != "global":
            memory, firsts, room = self.spaces[space]
            offsets = self._read(base, _TYPES["u32"]) + np.uint64(offset or 0)
            if offsets.max() + size > room:
                raise Fault(f"an access outside the {space} array")
            addresses = firsts[self.active] + offsets
        elif base in self.addresses:
            memory = self.memory
            addresses = self._read(base, _TYPES["u64"]) + np.uint64(offset or 0)
        else:
            raise Fault(f"{base} did not come from cvta.to.global")
        if loading:
            data = memory.load(addresses, size).view(dtype)
            for register, values in zip(registers, data.T, strict=True):
                self._write(register, values)
        else:
            data = np.stack([self._read(register, dtype) for register in registers], axis=1)
            memory.store(addresses, data.view(np.uint8))
        return None

    def _read(self, operand, dtype):
        if operand.startswith("%"):
            return _same_width(self.values[operand][self.active], dtype)
        if operand[:2] in ("0f", "0d"):
            bits = np.full(len(self.active), int(operand[2:], 16), f"u{len(operand[2:]) // 2}")
            return _same_width(bits, dtype)
        assert dtype.kind in "iu"
        named = operand in self.program.arrays or operand in self.program.tables_of_bytes
        return np.full(len(self.active), 0 if named else int(operand, 0), dtype)

    def _write(self, register, values):
        dtype = self.program.registers[register]
        if register not in self.values:
            self.values[register] = np.full(self.size * dtype.itemsize, 0xCD, np.uint8).view(dtype)
        self.values[register][self.active] = _same_width(values, dtype)


def _same_width(values, dtype):
    if values.dtype.itemsize != dtype.itemsize or (values.dtype == bool) != (dtype.kind == "b"):
        raise Fault(f"a {values.dtype} operand where the instruction takes {dtype}")
    return values.view(dtype)
