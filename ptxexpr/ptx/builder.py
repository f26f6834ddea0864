"""A builder for one PTX kernel: its declarations and its structured control flow.

It knows nothing of formulas. The instructions themselves are in `ptx.instructions`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

from ptxexpr.ptx.architectures import ptx_version
from ptxexpr.ptx.instructions import WARP, Instructions, Operand, bit_type, expect, unify
from ptxexpr.ptx.module import Import, Module, Signature
from ptxexpr.ptx.types import CONST, POINTER, PRED, SPACES, U32, Type, Value, immediate

__all__ = ["WARP", "BasicBlock", "Builder", "Case", "Operand"]

Case: TypeAlias = Callable[[], None]  # emits some code when it is called


class BasicBlock(NamedTuple):
    """Names code that is written after a switch's cases, and that only a `jump` reaches."""

    label: str
    body: Case


class Builder(Instructions):
    """Writes a module that has one kernel."""

    def __init__(self, entry: str, signature: Signature, threads: int | None = None) -> None:
        """Start a kernel. `threads` is the size of a block, if the code relies on one."""
        super().__init__()
        self._entry = entry
        self._threads = threads
        self._arrays: list[str] = []
        self._tables: dict[bytes, str] = {}
        self._signature = signature
        self._labels: Counter[str] = Counter()
        self._imports: set[Import] = set()
        if signature.indirect:
            self._arguments = self.cvta(self._define(POINTER, "ld.param.u64", "[arguments]"))

    def finish(self, arch: str, max_registers: int | None = None) -> Module:
        """Write the module's text for an architecture, with a limit on registers per thread."""
        imports = self.imports()
        declared = (
            {"arguments": POINTER} if self._signature.indirect else self._signature.parameters
        )
        lines = [
            f".version {ptx_version(arch)}",
            f".target {arch}",
            ".address_size 64",
            "",
            *map(_declaration, imports),
            *(
                f".const .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};"
                for data, name in self._tables.items()
            ),
            *[""] * bool(imports or self._tables),
            f".visible .entry {self._entry}(",
            ",\n".join(f"    .param .{of.name} {name}" for name, of in declared.items()),
            ")",
            *[f".maxnreg {max_registers}"] * bool(max_registers),
            "{",
            *self._arrays,
            *(f"    .reg .{of.name} %{of.prefix}<{n}>;" for of, n in self._registers.items()),
            "",
            *self._lines,
            "    ret;",
            "}",
            "",
        ]
        text = "\n".join(lines)
        return Module(text, self._entry, self._signature, imports, self._threads, max_registers)

    def imports(self) -> tuple[Import, ...]:
        """Return the library functions that the body has called so far."""
        return tuple(sorted(self._imports, key=lambda function: function.symbol))

    # Declarations

    def param(self, name: str) -> Value:
        """Load a kernel parameter. A pointer comes back as a global address."""
        of = self._signature.parameters[name]
        if self._signature.indirect:
            value = self.load(of, self._arguments, self._signature.offsets[name])
        else:
            value = self._define(of, f"ld.param.{of.name}", f"[{name}]")
        return self.cvta(value) if of is POINTER else value

    def reserve(self, of: Type, size: int) -> Value:
        """Declare `size` bytes of shared or local memory, and return their address."""
        name = f"{SPACES[of]}{len(self._arrays)}"
        self._arrays.append(f"    .{SPACES[of]} .align 16 .b8 {name}[{size:d}];")
        return self._define(of, "mov.u32", name)

    def table(self, data: bytes) -> Value:
        """Declare these bytes in constant memory, and return their address."""
        name = self._tables.setdefault(data, f"const{len(self._tables)}")
        return self._define(CONST, "mov.u32", name)

    def call(self, name: str, *arguments: Value) -> Value:
        """Call a function of the math library, which is linked in later."""
        of, _ = unify(("float",), *arguments)
        function = Import(name, of, len(arguments))
        self._imports.add(function)
        result = self.register(of)
        self._emit("call", f"({result})", function.symbol, f"({', '.join(map(str, arguments))})")
        return result

    # Control flow

    @contextmanager
    def when(self, flag: Value) -> Iterator[None]:
        """Run the body in the threads where the predicate holds."""
        end = self._new_label("skip")
        self._emit(f"@!{expect(PRED, flag)} bra", end)
        yield
        self._emit_label(end)

    @contextmanager
    def loop(
        self, first: Value, stop: Value, step: Operand, *, unroll: bool = True
    ) -> Iterator[Value]:
        """Loop over range(first, stop, step). Give the counter, which the body may assign."""
        top = self._new_label("loop")
        counter = self.variable(first)
        self._emit_label(top)
        if not unroll:
            self._emit('.pragma "nounroll"')
        self._emit(f"@{self.compare('ge', counter, stop)} bra", f"{top}_end")
        yield counter
        self.assign(counter, self.add(counter, step))
        self._emit("bra", top)
        self._emit_label(f"{top}_end")

    @contextmanager
    def forever(self) -> Iterator[Case]:
        """Loop without end, and give what emits a `break`. A warp must break together."""
        top = self._new_label("forever")
        self._emit_label(top)
        yield partial(self._emit, "bra.uni", f"{top}_end")
        self._emit("bra.uni", top)
        self._emit_label(f"{top}_end")

    @contextmanager
    def block(self, *, repeat: bool = False) -> Iterator[Case]:
        """Give what emits a `break`, which may diverge. With `repeat`, loop until one is taken."""
        top = self._new_label("block")
        if repeat:
            self._emit_label(top)
            self._emit('.pragma "nounroll"')
        yield partial(self._emit, "bra", f"{top}_end")
        if repeat:
            self._emit("bra", top)
        self._emit_label(f"{top}_end")

    @contextmanager
    def twice(self) -> Iterator[None]:
        """Run the body twice, without unrolling it."""
        top, again = self._new_label("twice"), self.variable(immediate(U32, 1))
        self._emit_label(top)
        self._emit('.pragma "nounroll"')
        yield
        more = self.compare("ne", again, 0)
        self.assign(again, immediate(U32, 0))
        self._emit(f"@{more} bra.uni", top)

    def switch(self, index: Value, cases: Mapping[int, Case], *blocks: BasicBlock) -> None:
        """Emit `brx.idx`, then the cases in the mapping's order, then the `blocks`.

        The index must be uniform across a warp, and at most the largest key. One that has no
        case traps.
        """
        table = self._new_label("switch")
        labels = [f"{table}_{n if n in cases else 'none'}" for n in range(max(cases) + 1)]
        self._lines.append(f"{table}: .branchtargets {', '.join(labels)};")
        self._emit("brx.idx.uni", expect(U32, index), table)
        for label, case in [*((labels[n], case) for n, case in cases.items()), *blocks]:
            self._emit_label(label)
            case()
            self._emit("bra.uni", f"{table}_end")
        if len(cases) < len(labels):
            self._emit_label(f"{table}_none")
            self._emit("trap")
        self._emit_label(f"{table}_end")

    def basic_block(self, body: Case) -> BasicBlock:
        """Label some code for a switch's cases to `jump` to. It must be passed to that `switch`."""
        return BasicBlock(self._new_label("aside"), body)

    def jump(self, to: BasicBlock) -> None:
        self._emit("bra.uni", to.label)

    def shared_tail(self, body: Case) -> Case:
        """Return an ending for several cases of a switch. The first emits it; the rest jump."""
        label, written = self._new_label("tail"), False

        def ending() -> None:
            nonlocal written
            if written:
                self._emit("bra.uni", label)
            else:
                written = True
                self._emit_label(label)
                body()

        return ending

    def _new_label(self, stem: str) -> str:
        self._labels[stem] += 1
        return f"${stem}{self._labels[stem]}"

    def _emit_label(self, label: str) -> None:
        self._lines.append(f"{label}:")


def _declaration(function: Import) -> str:
    parameter = f".param .{bit_type(function.type)}"
    parameters = ", ".join(f"{parameter} {name}" for name in "xyz"[: function.arity])
    return f".extern .func ({parameter} result) {function.symbol}({parameters});"
