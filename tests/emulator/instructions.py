"""Decode PTX instructions into the steps of machine.c, and check their operands' types.

libdevice is played by the host's libm.
"""

import ctypes
import ctypes.util
import functools
import struct

import numpy as np

from tests.emulator import machine
from tests.emulator.memory import Fault

_KINDS = {"u": "u", "b": "u", "s": "i", "f": "f"}
TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in _KINDS.items()
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
SPECIAL_REGISTERS = "%tid.x", "%ctaid.x", "%ctaid.y", "%ntid.x", "%nctaid.x"
BRANCHES = "bra", "bra.uni", "brx.idx.uni", "ret", "trap"
INSTRUCTION = struct.Struct("4Q" + 5 * "qQ")

_PRED, _U32, _U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]
_IMMEDIATE = -1  # in place of a register's number
_WHOLE_WARP = "0xffffffff"
_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


class Decoder:
    """Decodes the instructions of one `Program`."""

    def __init__(self, program):
        self.program = program
        self._numbers = {name: number for number, name in enumerate(SPECIAL_REGISTERS)}

    def decode(self, guard, opcode, operands):
        """Return an instruction's bytes."""
        if opcode in BRANCHES:
            return self._branch(guard, opcode, operands)
        assert guard is None
        target, *sources = operands
        if opcode == "call":
            return self._call(*operands)
        if opcode == "bar.warp.sync":  # a few threads must run in step, which they do here anyway
            return _pack(opcode if target == _WHOLE_WARP else "nothing")
        name, _, suffix = opcode.rpartition(".")
        dtype, step = TYPES[suffix], f"{name}.{suffix.replace('b', 'u')}"
        if name == "ld.param":
            offset, size = self.program.parameters[sources[0][1:-1]]
            assert size == dtype.itemsize
            return _pack(name, self._register(target, dtype), detail=offset, width=size)
        if name.startswith("ld."):
            return self._access(name, dtype, operands[-1], operands[:-1], self._register)
        if name.startswith("st."):
            return self._access(name, dtype, target, sources, self._operand)
        if name.startswith("red.global."):
            return self._atomic(step, dtype, *operands)
        if name.startswith("atom.global."):
            return self._atomic(step, dtype, *sources, target)
        if name.startswith(("shfl.", "vote.")):
            return self._across_warp(step, dtype, *operands)
        if opcode == "mov.b64" and len(operands) == 3:
            packs = self.program.registers[target].itemsize == 8
            types = [_U64, _U32, _U32] if packs else [_U32, _U32, _U64]
            return _pack("pack" if packs else "unpack", *map(self._register, operands, types))
        result, *types = _operand_types(name, dtype)
        return _pack(step, self._register(target, result), *map(self._operand, sources, types))

    def _register(self, name, dtype):
        _check_width(self.program.registers[name], dtype)
        return self._numbers.setdefault(name, len(self._numbers)), 0

    def _operand(self, text, dtype):
        if text.startswith("%"):
            return self._register(text, dtype)
        if text[:2] in ("0f", "0d"):
            _check_width(np.dtype(f"u{len(text[2:]) // 2}"), dtype)
            return _IMMEDIATE, int(text[2:], 16)
        assert dtype.kind in "iu"
        number = self.program.bases[text] if text in self.program.bases else int(text, 0)
        return _IMMEDIATE, int(dtype.type(number)) % 2**64

    def _branch(self, guard, opcode, operands):
        if opcode in ("trap", "brx.idx.uni"):
            assert guard is None
        if opcode == "trap":
            return _pack(opcode)
        if opcode == "brx.idx.uni":
            index, targets = self._register(operands[0], _U32), self.program.tables[operands[1]]
            return _pack(opcode, index, detail=targets.ctypes.data, count=len(targets))
        target = len(self.program.code) if opcode == "ret" else self.program.labels[operands[0]]
        if guard is None:
            return _pack("bra", detail=target)
        flag, wanted = self._register(guard.lstrip("!"), _PRED), not guard.startswith("!")
        return _pack("bra_if", flag, (_IMMEDIATE, wanted), detail=target)

    def _call(self, target, symbol, *sources):
        assert symbol in self.program.imports
        _, name, suffix = symbol.split("_")
        return _pack(
            f"call_{len(sources)}_{suffix}",
            self._register(target, TYPES[suffix]),
            *(self._operand(source, TYPES[suffix]) for source in sources),
            detail=ctypes.cast(_LIBM[name], ctypes.c_void_p).value,
        )

    def _across_warp(self, step, dtype, target, source, *rest):
        if rest[-1] != _WHOLE_WARP:
            raise Fault("a shuffle without its whole warp")
        lane, last = map(int, rest[:-1] or (0, 31))
        assert 0 <= lane <= last == 31
        return _pack(step, self._register(target, dtype), self._operand(source, dtype), detail=lane)

    def _access(self, name, dtype, address, values, decode):
        action, space, *_ = name.split(".")
        assert len(values) == (int(name[-1]) if name[-1].isdigit() else 1)
        base, offset = self._address(space, address)
        operands = (decode(value, dtype) for value in values)
        shape = {"width": dtype.itemsize, "count": len(values)}
        return _pack(f"{action}_{space}", base, *operands, detail=offset, **shape)

    def _atomic(self, step, dtype, address, source, *target):
        base, offset = self._address("global", address)
        operands = self._operand(source, dtype), *(self._register(old, dtype) for old in target)
        name = f"atomic_{step.split('.', 2)[2]}"
        return _pack(name, base, *operands, detail=offset, width=dtype.itemsize, count=1)

    def _address(self, space, text):
        base, _, offset = text[1:-1].partition("+")
        if space == "global" and base not in self.program.addresses:
            raise Fault(f"{base} did not come from cvta.to.global")
        return self._operand(base, _U64 if space == "global" else _U32), int(offset or 0)


def _pack(step, *operands, detail=0, width=0, count=0):
    fields = sum(operands, ()) + (_IMMEDIATE, 0) * (5 - len(operands))
    return INSTRUCTION.pack(machine.step(step), detail, width, count, *fields)


@functools.cache
def _operand_types(name, dtype):
    """Return those of an instruction on registers, with the result's first."""
    if name == "mad.wide":
        wide = np.dtype(f"{dtype.kind}8")
        return wide, dtype, dtype, wide
    if name in ("shl", "shr"):
        return dtype, dtype, _U32
    if name.startswith("setp."):
        return _PRED, dtype, dtype
    if name == "selp":
        return dtype, dtype, dtype, _PRED
    if name.startswith("cvt."):
        return TYPES[name.rpartition(".")[2]], dtype
    return (dtype,) * 4


def _check_width(given, wanted):
    if given.itemsize != wanted.itemsize or (given.kind == "b") != (wanted.kind == "b"):
        raise Fault(f"a {given} operand where the instruction takes {wanted}")
