"""What the builder hands to the runtime: a module's text, its signature and its imports."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ptxexpr.ptx.types import Type

_PARAMETER_BYTES = 4096  # the most that every GPU and driver accept


class Signature:
    """A kernel's parameters. Both its declaration and its packed arguments come from here.

    Arguments too many for parameter space are `indirect`: the same bytes lie in global memory,
    and the kernel's one real parameter points to them.
    """

    def __init__(self, parameters: Mapping[str, Type]) -> None:
        self.parameters = dict(parameters)
        self.offsets: dict[str, int] = {}
        layout, size = ["<"], 0
        for name, of in parameters.items():
            if not (of.code and name.isascii() and name.isidentifier()):
                raise TypeError(f"{name!a} of type .{of.name} cannot be a kernel parameter")
            padding = -size % of.size
            self.offsets[name] = size + padding
            layout.append("x" * padding + of.code)
            size += padding + of.size
        self._struct = struct.Struct("".join(layout))
        self.indirect = size > _PARAMETER_BYTES

    def pack(self, arguments: Sequence[float]) -> bytes:
        """Raises `struct.error` for a wrong count, or a value that its parameter cannot hold."""
        return self._struct.pack(*arguments)


class Import(NamedTuple):
    """A function of the math library, such as tanh for f32."""

    name: str
    type: Type
    arity: int

    @property
    def symbol(self) -> str:
        return f"libdevice_{self.name}_{self.type.name}"


@dataclass(frozen=True)
class Module:
    text: str
    entry: str
    signature: Signature
    imports: tuple[Import, ...]
    threads: int | None = None  # of a block, if the kernel was written for one size
    max_registers: int | None = None  # its `.maxnreg`, which its imports must also keep within
