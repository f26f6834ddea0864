"""The abstract machine over LLVM vectors, which compile to the host's SIMD instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir

from ptxexpr.ops import vector_math
from ptxexpr.ops.double_double import Body, LoopMachine
from ptxexpr.ops.machine import FLOAT32, FLOAT64, BitPrimitive, Format, Primitive, Real

Vector: TypeAlias = Any

# Several hardware vectors: each polynomial is one long chain, and these run side by side.
SIMD_BYTES = 128


def stack_slot(b: Any, first: Any) -> Any:
    """Return the address of a new variable. It is in the entry block, so LLVM can promote it."""
    block = b.block
    b.position_at_start(b.function.entry_basic_block)
    slot = b.alloca(first.type)
    b.position_at_end(block)
    b.store(first, slot)
    return slot


class LlvmMachine(LoopMachine[Vector]):
    def __init__(self, b: Any, fmt: Format, size: int = SIMD_BYTES) -> None:
        self.format = fmt
        self.lanes = size // fmt.dtype.itemsize
        self.real = ir.FloatType() if fmt is FLOAT32 else ir.DoubleType()
        self.vector = ir.VectorType(self.real, self.lanes)
        self._words = ir.VectorType(ir.IntType(fmt.bits), self.lanes)
        self._b = b
        self._needed: Vector | None = None  # inside a slow path, the lanes that take it
        self._active: Vector | None = None  # inside a loop, the lanes that are still in it
        self._primitives: dict[Primitive, Callable[..., Vector]] = {
            "add": b.fadd,
            "sub": b.fsub,
            "mul": b.fmul,
            "div": b.fdiv,
            "fma": partial(self._intrinsic, "fma"),
            "neg": b.fneg,
            "abs": partial(self._intrinsic, "fabs"),
            "sqrt": partial(self._intrinsic, "sqrt"),
            "floor": partial(self._intrinsic, "floor"),
            "ceil": partial(self._intrinsic, "ceil"),
            "copysign": partial(self._intrinsic, "copysign"),
            "lt": partial(b.fcmp_ordered, "<"),
            "le": partial(b.fcmp_ordered, "<="),
            "eq": partial(b.fcmp_ordered, "=="),
            "ne": partial(b.fcmp_unordered, "!="),
            "and": b.and_,
            "or": b.or_,
            "xor": b.xor,
            "not": b.not_,
            "where": b.select,
        }
        self._bit_primitives: dict[BitPrimitive, Callable[..., Vector]] = {
            "to_bits": lambda x: b.bitcast(x, self._words),
            "to_real": lambda x: b.bitcast(x, self.vector),
            "add": b.add,
            "sub": b.sub,
            "and": b.and_,
            "xor": b.xor,
            "shl": b.shl,
            "shr": b.lshr,
            "test": lambda x, mask: b.icmp_unsigned("!=", b.and_(x, mask), self.integer(0)),
        }

    def constant(self, value: float) -> Vector:
        return ir.Constant(self.vector, [float(self.format.round(value))] * self.lanes)

    def integer(self, value: int) -> Vector:
        return ir.Constant(self._words, [value] * self.lanes)

    def primitive(self, name: Primitive, *operands: Vector) -> Vector:
        return self._primitives[name](*operands)

    def bit_primitive(self, name: BitPrimitive, *operands: Vector) -> Vector:
        return self._bit_primitives[name](*operands)

    def library(self, name: str, *operands: Vector) -> Vector:
        """Use vector code where there is any, except in a slow path, which few lanes take."""
        libm = partial(self._libm, name, *operands)
        if self._needed is not None:
            return libm()
        if name in vector_math.UNARY:
            return self.run(vector_math.UNARY[name], *operands)
        if name == "atan2":
            value, is_unusual = vector_math.atan2(*(Real(self, x) for x in operands))
            return self.slow_path(is_unusual.handle, libm, value.handle)
        if name == "pow":
            b, wide = self._b, LlvmMachine(self._b, FLOAT64, 8 * self.lanes)
            base, exponent = (Real(wide, b.fpext(x, wide.vector)) for x in operands)
            value, is_unusual = vector_math.power(
                base, exponent, for_float32=self.format is FLOAT32
            )
            return self.slow_path(is_unusual.handle, libm, b.fptrunc(value.handle, self.vector))
        return libm()

    def _libm(self, name: str, *operands: Vector) -> Vector:
        """Call libm for each lane that needs it; in float64, so that float32 is all but exact."""
        b, double = self._b, ir.DoubleType()
        buffers = [stack_slot(b, operand) for operand in operands]
        arrays = [b.bitcast(buffer, self.real.as_pointer()) for buffer in buffers]
        mask = ir.IntType(self.lanes)
        needed = mask(-1) if self._needed is None else b.bitcast(self._needed, mask)
        remaining = stack_slot(b, needed)
        with self.loop(b.zext(b.ctpop(needed), ir.IntType(64))):
            lanes = b.load(remaining)
            b.store(b.and_(lanes, b.sub(lanes, mask(1))), remaining)
            lane = b.zext(b.cttz(lanes, ir.IntType(1)(1)), ir.IntType(64))
            elements = [b.gep(array, [lane]) for array in arrays]
            result = self._call(name, double, [b.fpext(b.load(x), double) for x in elements])
            b.store(b.fptrunc(result, self.real), elements[0])
        return b.load(buffers[0])

    def slow_path(self, flag: Vector, rare: Callable[[], Vector], usual: Vector) -> Vector:
        b = self._b
        result = stack_slot(b, usual)
        with b.if_then(self._any(flag), likely=False):
            outer, self._needed = self._needed, flag
            b.store(b.select(flag, rare(), usual), result)
            self._needed = outer
        return b.load(result)

    def fast_path(
        self, flag: Vector, general: Callable[[], Vector], usual: Callable[[], Vector]
    ) -> Vector:
        b = self._b
        result = stack_slot(b, self.constant(0))
        with b.if_else(self._any(flag), likely=False) as branches:
            for branch, compute in zip(branches, (general, usual), strict=True):
                with branch:
                    b.store(compute(), result)
        return b.load(result)

    def in_float64(self, function: Callable[..., Real], *operands: Vector) -> Vector:
        b, wide = self._b, LlvmMachine(self._b, FLOAT64, 8 * self.lanes)
        wide._active = ir.Constant(ir.VectorType(ir.IntType(1), self.lanes), [1] * self.lanes)
        result = wide.run(function, *(b.fpext(x, wide.vector) for x in operands))
        return b.fptrunc(result, self.vector)

    def repeat(
        self,
        condition: Callable[[Sequence[Vector]], Vector],
        step: Body[Vector],
        state: Sequence[Vector],
    ) -> Sequence[Vector]:
        """Loop while any lane's condition holds. The other lanes keep their state."""
        b, outer = self._b, self._active
        before, (top, body, end) = b.block, map(b.append_basic_block, ("while", "do", "done"))
        b.branch(top)
        b.position_at_end(top)
        variables = [b.phi(self.vector) for _ in state]
        flag = condition(variables)
        if outer is not None:
            self._active = flag = b.and_(flag, outer)
        b.cbranch(self._any(flag), body, end)
        b.position_at_end(body)
        for variable, first, new in zip(variables, state, step(variables), strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(new if outer is None else b.select(flag, new, variable), b.block)
        b.branch(top)
        b.position_at_end(end)
        self._active = outer
        return variables

    def subroutine(
        self, name: str, body: Body[Vector], operands: Sequence[Vector], large: bool
    ) -> Sequence[Vector]:
        def emit(arguments: Sequence[Vector]) -> Sequence[Vector]:
            outer, (self._active, *own) = self._active, arguments
            results, self._active = body(own), outer
            return results

        if not large:
            return body(operands)
        return self._call_shared(f"{name}.{self.lanes}", emit, [self._active, *operands])

    def _call_shared(
        self, name: str, body: Body[Vector], operands: Sequence[Vector]
    ) -> Sequence[Vector]:
        """Call the module's function of this name, which `body` emits if it is not there yet."""
        module = self._b.module
        if (function := module.globals.get(name)) is None:
            pair = ir.LiteralStructType([self.vector] * 2)
            function = ir.Function(module, ir.FunctionType(pair, [x.type for x in operands]), name)
            function.linkage = "internal"
            function.attributes.add("nounwind")
            b, caller = self._b, self._b.block
            b.position_at_end(function.append_basic_block())
            result = pair(ir.Undefined)
            for index, part in enumerate(body(function.args)):
                result = b.insert_value(result, part, index)
            b.ret(result)
            b.position_at_end(caller)
        returned = self._b.call(function, operands)
        return [self._b.extract_value(returned, index) for index in range(2)]

    def _any(self, flag: Vector) -> Any:
        mask = ir.IntType(self.lanes)
        return self._b.icmp_unsigned("!=", self._b.bitcast(flag, mask), mask(0))

    def spread(self, scalar: Any) -> Vector:
        """Return a vector with this number in every lane."""
        b, index = self._b, ir.IntType(32)
        first = b.insert_element(self.constant(0), scalar, index(0))
        return b.shuffle_vector(first, first, ir.VectorType(index, self.lanes)(None))

    @contextmanager
    def switch(self, index: Any) -> Iterator[Callable[[int], AbstractContextManager[None]]]:
        """Yield `case`: the code inside `with case(number):` runs if the index is that number."""
        b = self._b
        end = b.append_basic_block("switch.end")
        switch = b.switch(index, end)

        @contextmanager
        def case(number: int) -> Iterator[None]:
            b.position_at_end(b.append_basic_block("case"))
            switch.add_case(index.type(number), b.block)
            yield
            b.branch(end)

        yield case
        b.position_at_end(end)

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        """Run the body `count` times, at least once. Unrolling would only slow the compile."""
        b, module = self._b, self._b.module
        entry, body = b.block, b.append_basic_block("loop")
        b.branch(body)
        b.position_at_end(body)
        counter = b.phi(count.type)
        yield counter
        following = b.add(counter, count.type(1))
        counter.add_incoming(count.type(0), entry)
        counter.add_incoming(following, b.block)
        end = b.append_basic_block("loop.end")
        back = b.cbranch(b.icmp_signed("<", following, count), body, end)
        # A loop's metadata must begin with itself.
        hints = ir.MDValue(module, [], name=str(len(module.metadata)))
        hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
        back.set_metadata("llvm.loop", hints)
        b.position_at_end(end)

    def _intrinsic(self, name: str, *operands: Vector) -> Vector:
        return self._call(f"llvm.{name}.v{self.lanes}f{self.format.bits}", self.vector, operands)

    def _call(self, name: str, of: Any, arguments: Sequence[Any]) -> Any:
        module, signature = self._b.module, ir.FunctionType(of, [of] * len(arguments))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self._b.call(function, arguments)
