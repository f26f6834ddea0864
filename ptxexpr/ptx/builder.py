"""A typed builder for one PTX kernel. It knows nothing of formulas.

An instruction's type suffix and its result's register are derived from its operands, which must
agree, so a wrong width raises `TypeError` here and is never emitted. Floating-point instructions
always spell out `.rn`, which keeps ptxas from fusing them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from ptxexpr.ptx.architectures import ptx_version
from ptxexpr.ptx.module import Import, Module, Signature
from ptxexpr.ptx.types import (
    ADDRESS,
    CONST,
    F32,
    F64,
    POINTER,
    PRED,
    S32,
    S64,
    SPACES,
    U32,
    U64,
    Type,
    Value,
    immediate,
)

Operand: TypeAlias = Value | int
Case: TypeAlias = Callable[[], None]
WARP = 32
_NUMBER = ("integer", "float")


class Aside(NamedTuple):
    label: str
    body: Case


class Builder:
    def __init__(self, entry: str, signature: Signature, threads: int | None = None) -> None:
        self._entry = entry
        self._threads = threads
        self._arrays: list[str] = []
        self._tables: dict[bytes, str] = {}
        self._signature = signature
        self._lines: list[str] = []
        self._registers: Counter[Type] = Counter()
        self._labels: Counter[str] = Counter()
        self._imports: set[Import] = set()
        if signature.indirect:
            self._arguments = self.cvta(self._define(POINTER, "ld.param.u64", "[arguments]"))

    def finish(self, arch: str, most_registers: int | None = None) -> Module:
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
            *[f".maxnreg {most_registers}"] * bool(most_registers),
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
        return Module(text, self._entry, self._signature, imports, self._threads, most_registers)

    def imports(self) -> tuple[Import, ...]:
        """Return the library functions that the body has called so far."""
        return tuple(sorted(self._imports, key=lambda function: function.symbol))

    def listing(self) -> list[str]:
        """The lines of the body so far."""
        return [line.strip() for line in self._lines]

    def comment(self, text: str) -> None:
        self._lines.append(f"    // {text.encode('unicode_escape').decode()}")

    # Parameters and threads

    def param(self, name: str) -> Value:
        """The parameter's value. A pointer comes back as a global address."""
        of = self._signature.parameters[name]
        if self._signature.indirect:
            value = self.load(of, self._arguments, self._signature.offsets[name])
        else:
            value = self._define(of, f"ld.param.{of.name}", f"[{name}]")
        return self.cvta(value) if of is POINTER else value

    def special(self, name: str) -> Value:
        return self._define(U32, "mov.u32", f"%{name}")

    def grid(self) -> tuple[Value, Value]:
        """This thread's number in the whole grid, and the number of threads, in 64 bits."""
        names = "tid.x", "ntid.x", "ctaid.x", "nctaid.x"
        thread, threads, block, blocks = (self.cvt(U64, self.special(name)) for name in names)
        return self.mad(block, threads, thread), self.mul(blocks, threads)

    def opaque(self, x: Value) -> Value:
        """The same float32, but ptxas cannot see that it is."""
        zero = self.special("ctaid.y")  # as every grid is one row of blocks
        return self.bitcast(F32, self.logic("xor", self.bitcast(U32, x), zero))

    def shfl_xor(self, x: Value, distance: int) -> Value:
        """The float64 of the lane whose number differs by `distance`. The whole warp must call."""
        halves = [self.register(U32) for _ in range(2)]
        self._emit("mov.b64", _braced(halves), _of(F64, x))
        others = [
            self._define(U32, "shfl.sync.bfly.b32", half, f"{distance:d}, {WARP - 1}, 0xffffffff")
            for half in halves
        ]
        return self._define(F64, "mov.b64", _braced(others))

    def vote_any(self, flag: Value) -> Value:
        """Whether it holds on any thread of the warp, all of which must call."""
        return self._define(PRED, "vote.sync.any.pred", _of(PRED, flag), "0xffffffff")

    def synchronize_warp(self, threads: int = WARP) -> None:
        """After this a thread sees what the rest of its warp stored before."""
        self._emit("bar.warp.sync", f"{2**threads - 1:#x}")

    # Memory

    def cvta(self, pointer: Value) -> Value:
        return self._define(ADDRESS, "cvta.to.global.u64", _of(POINTER, pointer))

    def index(self, base: Value, index: Value, stride: Operand) -> Value:
        """The address base + index·stride. The stride is in bytes and may be negative."""
        stride = _of(S64, stride)
        return self._define(ADDRESS, "mad.lo.s64", _of(U64, index), stride, _of(ADDRESS, base))

    def element(self, base: Value, index: Value, size: Operand) -> Value:
        """The address base + index·size, for a 32-bit index. No product can overflow."""
        if _space(base) != "global":
            return self._define(base.type, "mad.lo.u32", _of(U32, index), _of(U32, size), base)
        of = S32 if index.type is S32 else U32
        operands = _of(of, index), _of(of, size), _of(ADDRESS, base)
        return self._define(ADDRESS, f"mad.wide.{of.name}", *operands)

    def reserve(self, of: Type, size: int) -> Value:
        """The address of this many bytes of shared or local memory."""
        name = f"{SPACES[of]}{len(self._arrays)}"
        self._arrays.append(f"    .{SPACES[of]} .align 16 .b8 {name}[{size:d}];")
        return self._define(of, "mov.u32", name)

    def table(self, data: bytes) -> Value:
        """The address of these bytes in constant memory."""
        name = self._tables.setdefault(data, f"const{len(self._tables)}")
        return self._define(CONST, "mov.u32", name)

    def load(self, of: Type, address: Value, offset: int = 0, *, read_only: bool = True) -> Value:
        return self.load_vector(of, 1, address, offset, read_only=read_only)[0]

    def load_vector(
        self, of: Type, count: int, address: Value, offset: int = 0, *, read_only: bool = True
    ) -> list[Value]:
        """Adjacent elements, aligned as a whole. `read_only` means that no thread writes them."""
        values = [self.register(of) for _ in range(count)]
        suffix, operand = _vector(values)
        space = _space(address) + ".nc" * (read_only and address.type is ADDRESS)
        self._emit(f"ld.{space}{suffix}", operand, _memory(address, offset))
        return values

    def store(self, address: Value, *values: Value, offset: int = 0) -> None:
        suffix, operand = _vector(values)
        self._emit(f"st.{_space(address)}{suffix}", _memory(address, offset), operand)

    def atomic_max(self, address: Value, least: Value) -> None:
        """Makes an integer in memory no less than this, whatever other threads do meanwhile."""
        of, _ = _alike(("integer",), least)
        self._emit(f"red.{_space(address)}.max.{of.name}", _memory(address, 0), least)

    def atomic_add(self, address: Value, count: Value) -> Value:
        """Adds to an integer in memory likewise, and gives what it was."""
        of, _ = _alike(("integer",), count)
        return self._define(of, f"atom.{_space(address)}.add.{of.name}", _memory(address, 0), count)

    def take_turn(self, address: Value, last: Value) -> Value:
        """As `atomic_add` of 1, once for a whole warp. After `last` the count is 0 again."""
        turn = self.variable(immediate(U32, 0))
        with self.when(self.compare("eq", self.special("tid.x"), 0)):
            self._emit(
                "atom.global.inc.u32", turn, _memory(_of(ADDRESS, address), 0), _of(U32, last)
            )
        return turn

    def shfl_lane0(self, x: Value) -> Value:
        return self._define(U32, "shfl.sync.idx.b32", _of(U32, x), f"0, {WARP - 1}, 0xffffffff")

    # Arithmetic

    def add(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("add", "add.rn", a, b)

    def sub(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("sub", "sub.rn", a, b)

    def mul(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("mul.lo", "mul.rn", a, b)

    def mad(self, a: Value, b: Operand, c: Operand) -> Value:
        return self._arithmetic("mad.lo", "fma.rn", a, b, c)

    def div(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("div", "div.rn", a, b)

    def rem(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("rem", None, a, b)

    def min(self, a: Value, b: Operand) -> Value:
        return self._arithmetic("min", None, a, b)  # for floats it would drop a NaN

    def sqrt(self, x: Value) -> Value:
        return self._arithmetic(None, "sqrt.rn", x)

    def approximate(self, name: str, x: Value) -> Value:
        return self._define(F32, f"{name}.approx.ftz.f32", _of(F32, x))

    def neg(self, x: Value) -> Value:
        return self._arithmetic(None, "neg", x)

    def abs(self, x: Value) -> Value:
        return self._arithmetic(None, "abs", x)

    def floor(self, x: Value) -> Value:
        return self._arithmetic(None, f"cvt.rmi.{x.type.name}", x)

    def ceil(self, x: Value) -> Value:
        return self._arithmetic(None, f"cvt.rpi.{x.type.name}", x)

    def copysign(self, size: Value, sign: Value) -> Value:
        return self._arithmetic(None, "copysign", sign, size)

    def logic(self, name: Literal["and", "or", "xor", "not"], a: Value, *b: Operand) -> Value:
        of, operands = _alike(("flag", "integer"), a, *b)
        return self._define(of, f"{name}.{'pred' if of is PRED else _untyped(of)}", *operands)

    def shift(self, name: Literal["shl", "shr"], x: Value, count: Operand) -> Value:
        """To the right, a signed number keeps its sign."""
        of, _ = _alike(("integer",), x)
        suffix = of.name if name == "shr" and of in (S32, S64) else _untyped(of)
        return self._define(of, f"{name}.{suffix}", x, _of(U32, count))

    def compare(self, name: Literal["lt", "le", "eq", "ne", "ge"], a: Value, b: Operand) -> Value:
        """As in C: with a NaN operand, only "ne" holds."""
        of, operands = _alike(_NUMBER, a, b)
        test = "neu" if name == "ne" and of.kind == "float" else name
        return self._define(PRED, f"setp.{test}.{of.name}", *operands)

    def select(self, flag: Value, yes: Value, no: Value) -> Value:
        of, operands = _alike((*_NUMBER, "pointer"), yes, no)
        return self._define(of, f"selp.{of.name}", *operands, _of(PRED, flag))

    def cvt(self, to: Type, x: Value) -> Value:
        """The nearest float to any number, or an integer in another width."""
        of, _ = _alike((*_NUMBER, "storage"), x)
        whole = to.kind in ("integer", "storage") and not to.name.startswith("f")
        if not (to.kind == "float" or (whole and not of.name.startswith("f"))):
            raise TypeError(f"cannot convert a .{of.name} to {to.kind} .{to.name}")
        if of is to:
            return x
        exact = whole or (of.name.startswith("f") and of.size < to.size)
        return self._define(to, f"cvt{'' if exact else '.rn'}.{to.name}.{of.name}", x)

    def truncate(self, x: Value) -> Value:
        return self._define(S32, "cvt.rzi.s32.f64", _of(F64, x))

    def bitcast(self, to: Type, x: Value) -> Value:
        if {to, x.type} not in ({F32, U32}, {F64, U64}):
            raise TypeError(f"cannot read a .{x.type.name} as a .{to.name}")
        return self._define(to, f"mov.{_untyped(to)}", x)

    def call(self, name: str, *arguments: Value) -> Value:
        """Calls the math library, which is linked in later."""
        of, _ = _alike(("float",), *arguments)
        function = Import(name, of, len(arguments))
        self._imports.add(function)
        result = self.register(of)
        self._emit("call", f"({result})", function.symbol, f"({', '.join(map(str, arguments))})")
        return result

    # Variables and control flow

    def register(self, of: Type) -> Value:
        """A register that has no value yet, for `assign`."""
        self._registers[of] += 1
        return Value(of, f"%{of.prefix}{self._registers[of] - 1}")

    def variable(self, first: Value) -> Value:
        """A register of its own, for `assign`."""
        return self._define(first.type, f"mov.{first.type.name}", first)

    def assign(self, variable: Value, value: Value) -> None:
        self._emit(f"mov.{variable.type.name}", variable, _of(variable.type, value))

    @contextmanager
    def when(self, flag: Value) -> Iterator[None]:
        end = self._label("skip")
        self._emit(f"@!{_of(PRED, flag)} bra", end)
        yield
        self._place(end)

    @contextmanager
    def loop(
        self, first: Value, stop: Value, step: Operand, *, unroll: bool = True
    ) -> Iterator[Value]:
        top = self._label("loop")
        counter = self.variable(first)
        self._place(top)
        if not unroll:
            self._emit('.pragma "nounroll"')
        self._emit(f"@{self.compare('ge', counter, stop)} bra", f"{top}_end")
        yield counter
        self.assign(counter, self.add(counter, step))
        self._emit("bra", top)
        self._place(f"{top}_end")

    @contextmanager
    def forever(self) -> Iterator[Case]:
        """A loop that gives the case which leaves it. A warp must leave together."""
        top = self._label("forever")
        self._place(top)
        yield partial(self._emit, "bra.uni", f"{top}_end")
        self._emit("bra.uni", top)
        self._place(f"{top}_end")

    @contextmanager
    def block(self, *, repeat: bool = False) -> Iterator[Case]:
        """Gives the jump to its end, which threads may take apart. It may repeat until they do."""
        top = self._label("block")
        if repeat:
            self._place(top)
            self._emit('.pragma "nounroll"')
        yield partial(self._emit, "bra", f"{top}_end")
        if repeat:
            self._emit("bra", top)
        self._place(f"{top}_end")

    @contextmanager
    def twice(self) -> Iterator[None]:
        """A loop of two rounds."""
        top, again = self._label("twice"), self.variable(immediate(U32, 1))
        self._place(top)
        self._emit('.pragma "nounroll"')
        yield
        more = self.compare("ne", again, 0)
        self.assign(again, immediate(U32, 0))
        self._emit(f"@{more} bra.uni", top)

    def switch(self, index: Value, cases: Mapping[int, Case], *asides: "Aside") -> None:
        """Runs one case. They are written in their order, and then the `asides`. The index must be
        the same across a warp, and no greater than the last case's. One that has none traps."""
        table = self._label("switch")
        labels = [f"{table}_{n if n in cases else 'none'}" for n in range(max(cases) + 1)]
        self._lines.append(f"{table}: .branchtargets {', '.join(labels)};")
        self._emit("brx.idx.uni", _of(U32, index), table)
        for label, case in [*((labels[n], case) for n, case in cases.items()), *asides]:
            self._place(label)
            case()
            self._emit("bra.uni", f"{table}_end")
        if len(cases) < len(labels):
            self._place(f"{table}_none")
            self._emit("trap")
        self._place(f"{table}_end")

    def aside(self, body: Case) -> "Aside":
        """A case of a switch that has no number: the others `jump` to it."""
        return Aside(self._label("aside"), body)

    def jump(self, to: "Aside") -> None:
        self._emit("bra.uni", to.label)

    def tail(self, body: Case) -> Case:
        """An ending for several cases of a switch. The first writes it; the rest jump there."""
        label, written = self._label("tail"), False

        def ending() -> None:
            nonlocal written
            if written:
                self._emit("bra.uni", label)
            else:
                written = True
                self._place(label)
                body()

        return ending

    def _arithmetic(self, integer: str | None, real: str | None, a: Value, *b: Operand) -> Value:
        of, operands = _alike(_NUMBER, a, *b)
        opcode = real if of.kind == "float" else integer
        if opcode is None:
            raise TypeError(f"{integer or real} does not take a .{of.name}")
        return self._define(of, f"{opcode}.{of.name}", *operands)

    def _define(self, of: Type, opcode: str, *operands: Value | str) -> Value:
        result = self.register(of)
        self._emit(opcode, result, *operands)
        return result

    def _emit(self, opcode: str, *operands: Value | str) -> None:
        self._lines.append(f"    {opcode:<19} {', '.join(map(str, operands))}".rstrip() + ";")

    def _label(self, stem: str) -> str:
        self._labels[stem] += 1
        return f"${stem}{self._labels[stem]}"

    def _place(self, label: str) -> None:
        self._lines.append(f"{label}:")


def _of(wanted: Type, operand: Operand) -> Value:
    value = operand if isinstance(operand, Value) else immediate(wanted, operand)
    if value.type is not wanted:
        found = value.type
        raise TypeError(f"{value} is {found.kind} .{found.name}, not {wanted.kind} .{wanted.name}")
    return value


def _alike(kinds: Sequence[str], first: Value, *others: Operand) -> tuple[Type, list[Value]]:
    """The one type of all the operands, which must be of one of these kinds."""
    of = first.type
    if of.kind not in kinds:
        raise TypeError(f"{first} is {of.kind} .{of.name}, not {' or '.join(kinds)}")
    return of, [first, *(_of(of, other) for other in others)]


def _untyped(of: Type) -> str:
    return f"b{8 * of.size}"


def _space(address: Value) -> str:
    return SPACES.get(address.type) or SPACES[_of(ADDRESS, address).type]


def _memory(address: Value, offset: int) -> str:
    return f"[{address}{f'+{offset:d}' if offset else ''}]"


def _braced(values: Sequence[Value]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _vector(values: Sequence[Value]) -> tuple[str, str]:
    """The type suffix and the operand for a load or a store of these values."""
    of, _ = _alike((*_NUMBER, "storage", "pointer"), *values)
    if len(values) not in (1, 2, 4) or len(values) * of.size > 16:
        raise TypeError(f"there is no vector of {len(values)} .{of.name}")
    name = _untyped(of) if of.name == "f16" else of.name
    if len(values) == 1:
        return f".{name}", values[0].text
    return f".v{len(values)}.{name}", _braced(values)


def _declaration(function: Import) -> str:
    parameter = f".param .{_untyped(function.type)}"
    parameters = ", ".join(f"{parameter} {name}" for name in "xyz"[: function.arity])
    return f".extern .func ({parameter} result) {function.symbol}({parameters});"
