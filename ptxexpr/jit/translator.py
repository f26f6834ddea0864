"""Compiles a loop's helper from its Python source, so that the GPU runs what Numba does.

It takes a part of what `jit.loops` allows, with the same bits for the result:

- Numbers are integers, float64 and bool, and a name keeps the type that it first gets. `and` and
  `or` give a bool.
- An integer has 32 bits, which takes half the instructions, and must fit in them. It has 64 if it
  comes from an array of those, from a larger constant, or from `<<`.
- Arrays have one axis or two, of which the last is dense. They are indexed from 0, sliced as
  `array[first:]`, and not checked. `//` and `%` are for whole numbers that are not negative.
- Tuples, and calls to other helpers, are taken apart and written out here. Only a known tuple of
  bytes can have an index that is not known.
"""

import ast
import builtins
import functools
import math
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.jit.loops import HELPERS
from ptxexpr.ptx.builder import Builder, Case
from ptxexpr.ptx.types import F32, F64, PRED, S32, S64, TYPES, U32, U64, Type, Value, immediate
from ptxexpr.util import sources
from ptxexpr.util.strided import View


class Array(NamedTuple):
    address: Value
    of: Type
    length: Value | None  # if it is a whole one
    pitch: Value | None  # in bytes, if it has two axes
    fixed: bool = False  # whether it is an argument of the kernel, whose registers never change


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Over what nested tuples hold, and the same places in `others`."""
    if not isinstance(tree, tuple) or isinstance(tree, View | Array | Value):
        return function(tree, *others)
    parts = (map_leaves(function, *each) for each in zip(tree, *others, strict=True))
    return tuple.__new__(type(tree), parts)


@functools.cache
def _definition(function: Callable[..., Any]) -> tuple[ast.FunctionDef, Counter[str]]:
    """With how many places give each name a value."""
    [definition] = ast.parse(sources.text_of(function)).body
    assert isinstance(definition, ast.FunctionDef)
    names = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
    stores = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    return definition, stores + Counter(parameter.arg for parameter in definition.args.args)


def _floor_divide(k: Builder, a: Value, b: Value) -> Value:
    return k.shift("shr", a, 1) if b.text == "2" else k.div(a, b)


_ARITHMETIC: dict[type[ast.AST], tuple[Callable[..., Value], Callable[[Any, Any], Any]]] = {
    ast.Add: (Builder.add, operator.add),
    ast.Sub: (Builder.sub, operator.sub),
    ast.Mult: (Builder.mul, operator.mul),
    ast.Div: (Builder.div, operator.truediv),
    ast.FloorDiv: (_floor_divide, operator.floordiv),
    ast.Mod: (Builder.rem, operator.mod),
    ast.BitAnd: (lambda k, a, b: k.logic("and", a, b), operator.and_),
    ast.BitOr: (lambda k, a, b: k.logic("or", a, b), operator.or_),
    ast.BitXor: (lambda k, a, b: k.logic("xor", a, b), operator.xor),
    ast.LShift: (lambda k, a, b: k.shift("shl", k.cvt(S64, a), k.cvt(U32, b)), operator.lshift),
    ast.RShift: (lambda k, a, b: k.shift("shr", a, k.cvt(U32, b)), operator.rshift),
}
# With whether the operands change places.
_COMPARISONS: dict[type[ast.AST], tuple[Any, bool]] = {
    ast.Lt: ("lt", False),
    ast.LtE: ("le", False),
    ast.Gt: ("lt", True),
    ast.GtE: ("le", True),
    ast.Eq: ("eq", False),
    ast.NotEq: ("ne", False),
}


class Call(ast.NodeVisitor):
    """One call of a function, written out in place.

    An expression gives a `Value`, an `Array`, a Python object that is known already, or a tuple.
    """

    def __init__(
        self,
        k: Builder,
        function: Callable[..., Any],
        intrinsics: Mapping[object, Callable[..., Any]],
    ) -> None:
        """`intrinsics` write the code of some helpers, and are given this and their arguments."""
        self._k, self._function, self._intrinsics = k, function, intrinsics
        self._definition, self._stores = _definition(function)
        self._locals: dict[str, Any] = {}
        self._names = ChainMap(self._locals, function.__globals__, vars(builtins))
        self._loops: list[tuple[Case, Case]] = []  # the jumps of `break` and `continue`

    def run(self, *arguments: Any) -> Any:
        self._k.comment(self._definition.name)
        for parameter, argument in zip(self._definition.args.args, arguments, strict=True):
            unchanged = self._stores[parameter.arg] == 1
            self._locals[parameter.arg] = argument if unchanged else self._copy(argument)
        with self._k.block() as self._return:
            self._run(self._definition.body)
        return self._locals.get("return")

    def generic_visit(self, node: ast.AST) -> Any:
        raise TypeError(f"{self._function.__name__}: cannot compile {ast.unparse(node)!r}")

    # Statements

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self._copy(self.visit(node.value), changing=False)  # so that a, b = b, a swaps
        for target in node.targets:
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_Return(self, node: ast.Return) -> None:
        if node.value:
            self._bind("return", self.visit(node.value))
        self._return()

    def visit_If(self, node: ast.If) -> None:
        self._branch(node.test, partial(self._run, node.body), partial(self._run, node.orelse))

    def visit_For(self, node: ast.For) -> None:
        if isinstance(node.iter, ast.Tuple) and not node.orelse:
            items = self._copy(self.visit(node.iter), changing=False)
            self._stores = self._stores + Counter([ast.unparse(node.target)])
            with self._k.block() as leave:
                for item in items:
                    self._assign(node.target, item)
                    self._round(node, leave)
            return
        first, stop, step = self._range(node.iter)
        counter, end = self._copy(tuple(self._alike(first, stop)))
        ascending = (counter, end) if step > 0 else (end, counter)
        with self._loop(node, partial(self._k.compare, "lt", *ascending)):
            self._assign(node.target, counter)
            self._k.assign(counter, self._k.add(counter, step))

    def visit_While(self, node: ast.While) -> None:
        with self._loop(node, lambda: self._flag(self.visit(node.test))):
            pass

    def visit_Break(self, node: ast.Break) -> None:
        self._loops[-1][0]()

    def visit_Continue(self, node: ast.Continue) -> None:
        self._loops[-1][1]()

    def _range(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name("range"), [stop]):
                return 0, self.visit(stop), 1
            case ast.Call(ast.Name("range"), bounds):
                return [*map(self.visit, bounds), 1][:3]
        return self.generic_visit(node)

    @contextmanager
    def _loop(self, node: ast.For | ast.While, goes_on: Callable[[], Value]) -> Iterator[None]:
        """Gives the start of each round."""
        if node.orelse:
            self.generic_visit(node)
        with self._k.block(repeat=True) as leave:
            with self._k.when(self._k.logic("not", goes_on())):
                leave()
            yield
            self._round(node, leave)

    def _round(self, node: ast.For | ast.While, leave: Case) -> None:
        with self._k.block() as skip:
            self._loops.append((leave, skip))
            self._run(node.body)
            self._loops.pop()

    def _branch(self, test: ast.expr, yes: Case, no: Case) -> None:
        if not isinstance(condition := self.visit(test), Value):
            (yes if condition else no)()
            return
        with self._k.block() as leave:
            with self._k.when(self._flag(condition)):
                yes()
                leave()
            no()

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name("_"):
                pass
            case ast.Name(name):
                self._bind(name, value)
            case ast.Tuple(targets):
                for each, part in zip(targets, value, strict=True):
                    self._assign(each, part)
            case ast.Subscript(array, index):
                element = self.index(self.visit(array), self.visit(index))
                self._k.store(element.address, self._k.cvt(element.of, self.number(value)))
            case _:
                self.generic_visit(target)

    def _bind(self, name: str, value: Any) -> None:
        def assign(variable: Any, new: Any) -> None:
            if not isinstance(variable, Array):
                new = self._value(new)
                self._k.assign(
                    variable,
                    self._k.cvt(S64, new) if new.type is S32 and variable.type is S64 else new,
                )
                return
            if variable.of is not new.of or bool(variable.pitch) != bool(new.pitch):
                raise TypeError(f"{name} cannot become another kind of array")
            for field in "address", "length", "pitch":
                if getattr(variable, field):
                    self._k.assign(getattr(variable, field), getattr(new, field))

        if name in self._locals:
            map_leaves(assign, self._locals[name], value)
        else:
            self._locals[name] = self._copy(value, changing=self._stores[name] != 1)

    def _copy(self, value: Any, *, changing: bool = True) -> Any:
        """In registers of its own, unless neither it nor the original can change."""

        def copy(leaf: Any) -> Any:
            if not changing and (
                leaf.fixed if isinstance(leaf, Array) else not isinstance(leaf, Value)
            ):
                return leaf
            if not isinstance(leaf, Array):
                return self._k.variable(self._value(leaf))
            address, of, length, pitch, _ = leaf
            length, pitch = (field and self._k.variable(field) for field in (length, pitch))
            return Array(self._k.variable(address), of, length, pitch)

        return map_leaves(copy, value)

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self._names[node.id]

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return getattr(self.visit(node.value), node.attr)

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self.visit, node.elts))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        array = self.visit(node.value)
        match node.slice:
            case ast.Slice(ast.expr() as first, None, None) if not array.pitch:
                return self.index(array, self.visit(first))
        index = self.visit(node.slice)
        if not isinstance(array, Array):
            if not isinstance(index, Value):
                return array[index]
            address = self._k.element(self._k.table(bytes(array)), self._k.cvt(U32, index), 1)
            return self._k.cvt(S32, self._k.load(TYPES[np.dtype(np.uint8)], address))
        element = self.index(array, index)
        if array.pitch and type(index) is not tuple:
            return element
        value = self._k.load(element.of, element.address, read_only=False)
        return self._k.cvt(
            F64 if element.of.kind == "float" else S64 if element.of is S64 else S32, value
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        k, operand = self._k, self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return k.logic("not", self._flag(operand))
        if not isinstance(node.op, ast.USub):
            return self.generic_visit(node)
        if not isinstance(operand, Value):
            return -operand
        return k.neg(operand) if operand.type is F64 else k.sub(*self._alike(0, operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if type(node.op) not in _ARITHMETIC:
            return self.generic_visit(node)
        (emit, fold), a, b = (
            _ARITHMETIC[type(node.op)],
            self.visit(node.left),
            self.visit(node.right),
        )
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return fold(a, b)
        a, b = self._alike(a, b, real=isinstance(node.op, ast.Div))
        if isinstance(node.op, ast.FloorDiv) and a.type is F64:
            return self.generic_visit(node)
        return emit(self._k, a, b)

    def visit_Compare(self, node: ast.Compare) -> Any:
        pairs = pairwise(map(self.visit, [node.left, *node.comparators]))
        first, *rest = (self._compare(op, *pair) for op, pair in zip(node.ops, pairs, strict=True))
        return reduce(lambda a, b: self._k.logic("and", self._flag(a), self._flag(b)), rest, first)

    def _compare(self, op: ast.cmpop, a: Any, b: Any) -> Any:
        k = self._k
        if isinstance(op, ast.In | ast.NotIn):
            found = reduce(partial(k.logic, "or"), (k.compare("eq", *self._alike(a, x)) for x in b))
            return found if isinstance(op, ast.In) else k.logic("not", found)
        name, swapped = _COMPARISONS[type(op)]
        a, b = (b, a) if swapped else (a, b)
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return getattr(operator, name)(a, b)
        return k.compare(name, *self._alike(a, b))

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        k, result = self._k, self._k.register(PRED)
        with k.block() as leave:
            for operand in node.values:
                k.assign(result, self._flag(self.visit(operand)))
                with k.when(result if isinstance(node.op, ast.Or) else k.logic("not", result)):
                    leave()
        return result

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        name = f"choice {id(node)}"

        def take(arm: ast.expr) -> None:
            self._bind(name, self.visit(arm))

        self._branch(node.test, partial(take, node.body), partial(take, node.orelse))
        return self._locals[name]

    def visit_Call(self, node: ast.Call) -> Any:
        k, function, arguments = self._k, self.visit(node.func), list(map(self.visit, node.args))
        if node.keywords:
            return self.generic_visit(node)
        if function in self._intrinsics:
            return self._intrinsics[function](self, *arguments)
        if function in HELPERS:
            return Call(k, function, self._intrinsics).run(*arguments)
        if function is len and arguments[0].length:
            return arguments[0].length
        if function is bool:
            return self._flag(*arguments)
        if function is int:
            number = self.number(*arguments)
            return k.truncate(number) if number.type is F64 else number
        if isinstance(function, type) and issubclass(function, tuple):
            return function(*arguments)
        if function in (min, max):
            a, b = self._alike(*arguments)
            return k.select(k.compare("lt", *((b, a) if function is min else (a, b))), b, a)
        of_a_float: dict[object, Callable[[Value], Value]] = {
            float: lambda x: x,
            np.float32: partial(k.cvt, F32),
            abs: k.abs,
            math.sqrt: k.sqrt,
            math.isfinite: lambda x: k.compare("lt", k.abs(x), immediate(F64, math.inf)),
        }
        if function not in of_a_float:
            return self.generic_visit(node)
        return of_a_float[function](*self._alike(*arguments, real=True))

    def index(self, array: Array, index: Any) -> Array:
        """The array from that element on; or that line of one with two axes."""
        for place in index if type(index) is tuple else [index]:
            if isinstance(place, int) and place < 0:
                raise TypeError(f"{self._function.__name__}: cannot index from the end")
            k, number, stride = self._k, self.number(place), array.pitch or array.of.size
            if number.type is S32:
                address = k.element(array.address, number, stride)
            else:
                wide = k.cvt(S64, stride) if isinstance(stride, Value) else stride
                address = k.index(array.address, k.cvt(U64, number), wide)
            array = Array(address, array.of, None, None)
        return array

    def _alike(self, *operands: Any, real: bool = False) -> list[Value]:
        values = list(map(self.number, operands))
        types = {value.type for value in values}
        of = F64 if real or types & {F32, F64} else S64 if S64 in types else S32
        return [self._k.cvt(of, value) for value in values]

    def number(self, operand: Any) -> Value:
        if (value := self._value(operand)).type is PRED:
            return self._k.select(value, immediate(S32, 1), immediate(S32, 0))
        return value

    def _flag(self, operand: Any) -> Value:
        if (value := self._value(operand)).type is PRED:
            return value
        return self._k.compare("ne", value, immediate(value.type, 0))

    def _value(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, bool):
            return self._k.compare("ne", immediate(S32, int(value)), 0)
        return immediate(
            F64 if isinstance(value, float) else S32 if abs(value) < 2**31 else S64, value
        )
