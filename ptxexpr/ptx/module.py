"""What the builder hands to the runtime: a module's text, its signature and its imports."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, SupportsIndex

from ptxexpr.ptx.types import Type

_PARAMETER_BYTES = 4096  # the most that every GPU and driver accept


class Signature:
    """Lists a kernel's parameters. Both its declaration and its packed arguments come from here.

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
        self.pack_in_order = struct.Struct("".join(layout)).pack
        self._in_order = itemgetter(*parameters) if len(parameters) > 1 else None
        self.indirect = size > _PARAMETER_BYTES

    def pack(self, arguments: Mapping[str, float | SupportsIndex]) -> bytes:
        """Pack each parameter's argument, and ignore any others.

        Raises `KeyError` for one that is missing, and `struct.error` for one that does not fit.
        """
        if self._in_order:
            return self.pack_in_order(*self._in_order(arguments))
        return self.pack_in_order(*[arguments[name] for name in self.parameters])

    def packer(self, fixed: Mapping[str, float], rest: Sequence[str]) -> Callable[..., bytes]:
        """Return what packs the `fixed` arguments and then the `rest`, given in that order."""
        if [*fixed, *rest] != [*self.parameters]:
            raise KeyError(f"the parameters are {[*self.parameters]}, not {[*fixed, *rest]}")
        return functools.partial(self.pack_in_order, *fixed.values())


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
