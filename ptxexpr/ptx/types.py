"""PTX types, and operands that carry theirs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ptxexpr.ops.machine import FLOAT32, FLOAT64


@dataclass(frozen=True, eq=False)
class Type:
    """Describes a PTX type. Equality is identity, so counts, pointers and addresses never mix."""

    name: str  # the suffix of its instructions
    kind: Literal["flag", "integer", "float", "storage", "pointer"]
    size: int  # in bytes
    prefix: str  # that its registers' names start with
    code: str = ""  # its `struct` format character, if a kernel can take it as a parameter


PRED = Type("pred", "flag", 0, "p")
U32 = Type("u32", "integer", 4, "r", "I")
S32 = Type("s32", "integer", 4, "s", "i")
U64 = Type("u64", "integer", 8, "rd", "Q")
S64 = Type("s64", "integer", 8, "sd", "q")
F32 = Type("f32", "float", 4, "f", "f")
F64 = Type("f64", "float", 8, "fd", "d")
# A generic pointer, as the host has it. Only `cvta.to.global` makes it an address to load from.
POINTER = Type("u64", "pointer", 8, "ptr", "Q")
ADDRESS = Type("u64", "pointer", 8, "a")  # an address in global memory
SHARED = Type("u32", "pointer", 4, "sa")  # an address in a block's shared memory
LOCAL = Type("u32", "pointer", 4, "la")  # an address in a thread's local memory
CONST = Type("u32", "pointer", 4, "ca")  # an address in constant memory
SPACES = {ADDRESS: "global", SHARED: "shared", LOCAL: "local", CONST: "const"}

_U8 = Type("u8", "storage", 1, "ub")
TYPES = {
    np.dtype(dtype): ptx_type
    for dtype, ptx_type in {
        "?": _U8,
        "u1": _U8,
        "i1": Type("s8", "storage", 1, "sb"),
        "u2": Type("u16", "storage", 2, "uh"),
        "i2": Type("s16", "storage", 2, "sh"),
        "f2": Type("f16", "storage", 2, "h"),
        "u4": U32,
        "i4": S32,
        "u8": U64,
        "i8": S64,
        "f4": F32,
        "f8": F64,
    }.items()
}
BY_PREFIX = {of.prefix: of for of in (POINTER, *TYPES.values())}  # the types that parameters have


class Value(NamedTuple):
    """Names a register or an immediate."""

    type: Type
    text: str

    def __str__(self) -> str:
        return self.text


def immediate(of: Type, number: float) -> Value:
    """Make an exact literal. A float is written as its bits, and never passes through decimal."""
    if of is F32:
        return Value(of, f"0f{FLOAT32.encode(number):08X}")
    if of is F64:
        return Value(of, f"0d{FLOAT64.encode(number):016X}")
    span = 256**of.size
    lowest = -span // 2 if of.name.startswith("s") else 0
    if of.kind != "integer" or not isinstance(number, int) or not lowest <= number < lowest + span:
        raise TypeError(f"{number!r} is not a .{of.name}")
    return Value(of, f"{number:#x}" if number > 0xFFFF else f"{number:d}")
