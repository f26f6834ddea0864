"""Compiles a loop's helper from its Python source, so that the GPU runs what Numba does.

It takes a part of what `jit.loops` allows, with the same bits for the result:

- Numbers are int64, float64 and bool, and a name keeps the type that it first gets.
- Arrays have one axis or two, of which the last is dense. They are indexed from 0, sliced as
  `array[first:]`, and not checked. `//` is for numbers that are not negative.
- Tuples, and calls to other helpers, are taken apart and written out here.
"""

import ast
import builtins
import inspect
import math
import operator
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.jit.loops import HELPERS
from ptxexpr.ptx.builder import Builder, Case
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F32, F64, POINTER, PRED, S64, TYPES, U64, Type, Value, immediate
from ptxexpr.strided import View

# Of a block. Fewer than a warp, as each thread goes its own way and waits for the others' ways.
_THREADS = 4


class _Form(NamedTuple):
    """Of an argument."""

    dtype: np.dtype[Any]
    axes: int


class _Array(NamedTuple):
    address: Value
    of: Type
    pitch: Value | None  # in bytes, if it has two axes


class LoopKernel(NamedTuple):
    """Calls `function(i, argument)` for each i below its first parameter, on a thread each."""

    function: Callable[[int, Any], None]
    form: Any  # the argument, with a `_Form` for each of its arrays and numbers

    @staticmethod
    def of(function: Callable[[int, Any], None], argument: Any) -> tuple["LoopKernel", list[Any]]:
        """With the rest of the launch's arguments. `argument` holds `View`s and numbers."""
        flat: list[Any] = []

        def describe(leaf: Any) -> _Form:
            if not isinstance(leaf, View):
                flat.append(leaf)
                return _Form(np.dtype(type(leaf)), 0)
            flat.extend([leaf.address, *leaf.strides[:-1]])
            return _Form(leaf.dtype, len(leaf.shape))

        return LoopKernel(function, map_leaves(describe, argument)), flat

    def generate(self, arch: str) -> Module:
        types: list[Type] = []
        map_leaves(lambda form: types.extend(_parameters(form)), self.form)
        parameters = {"count": U64} | {f"argument{i}": of for i, of in enumerate(types)}
        k, numbers = Builder(self.function.__name__, Signature(parameters), _THREADS), count()

        def receive(form: _Form) -> Value | _Array:
            first, *pitch = (k.param(f"argument{next(numbers)}") for _ in _parameters(form))
            if form.axes:
                return _Array(first, TYPES[form.dtype], pitch[0] if pitch else None)
            return k.compare("ne", first, 0) if form.dtype.kind == "b" else first

        argument, (thread, _) = map_leaves(receive, self.form), k.grid()
        with k.when(k.compare("lt", thread, k.param("count"))):
            _Call(k, self.function).run(k.cvt(S64, thread), argument)
        return k.finish(arch)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Over what nested tuples hold, and the same places in `others`."""
    if not isinstance(tree, tuple) or isinstance(tree, View | _Form | _Array | Value):
        return function(tree, *others)
    parts = (map_leaves(function, *each) for each in zip(tree, *others, strict=True))
    return tuple.__new__(type(tree), parts)


def _parameters(form: _Form) -> list[Type]:
    return [POINTER, S64][: form.axes] or [F64 if form.dtype.kind == "f" else S64]


_ARITHMETIC: dict[type[ast.AST], tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("div", operator.floordiv),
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


class _Call(ast.NodeVisitor):
    """One call of a function, written out in place.

    An expression gives a `Value`, an `_Array`, a Python object that is known already, or a tuple.
    """

    def __init__(self, k: Builder, function: Callable[..., Any]) -> None:
        self._k, self._function = k, function
        self._locals: dict[str, Any] = {}
        self._names = ChainMap(self._locals, function.__globals__, vars(builtins))
        self._breaks: list[Case] = []

    def run(self, *arguments: Any) -> Any:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(self._function))).body
        assert isinstance(definition, ast.FunctionDef)
        self._k.comment(definition.name)
        for parameter, argument in zip(definition.args.args, arguments, strict=True):
            self._bind(parameter.arg, argument)
        with self._k.block() as self._return:
            self._run(definition.body)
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
        value = self._copy(self.visit(node.value))  # so that a, b = b, a swaps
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
        first, stop, step = self._range(node.iter)
        counter, end = self._copy((first, stop))
        ascending = (counter, end) if step > 0 else (end, counter)
        with self._loop(node, partial(self._k.compare, "lt", *ascending)):
            self._assign(node.target, counter)
            self._k.assign(counter, self._k.add(counter, step))

    def visit_While(self, node: ast.While) -> None:
        with self._loop(node, lambda: self._value(self.visit(node.test))):
            pass

    def visit_Break(self, node: ast.Break) -> None:
        self._breaks[-1]()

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
            self._breaks.append(leave)
            self._run(node.body)
            self._breaks.pop()

    def _branch(self, test: ast.expr, yes: Case, no: Case) -> None:
        with self._k.block() as leave:
            with self._k.when(self._value(self.visit(test))):
                yes()
                leave()
            no()

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value)
            case ast.Tuple(targets):
                for each, part in zip(targets, value, strict=True):
                    self._assign(each, part)
            case ast.Subscript(array, index):
                element = self._index(self.visit(array), self.visit(index))
                self._k.store(element.address, self._k.cvt(element.of, self._value(value)))
            case _:
                self.generic_visit(target)

    def _bind(self, name: str, value: Any) -> None:
        def assign(variable: Any, new: Any) -> None:
            if not isinstance(variable, _Array):
                self._k.assign(variable, self._value(new))
            elif variable[1:] == new[1:]:
                self._k.assign(variable.address, new.address)
            else:
                raise TypeError(f"{name} cannot become another kind of array")

        if name in self._locals:
            map_leaves(assign, self._locals[name], value)
        else:
            self._locals[name] = self._copy(value)

    def _copy(self, value: Any) -> Any:
        """In registers of its own."""

        def copy(leaf: Any) -> Any:
            if isinstance(leaf, _Array):
                return leaf._replace(address=self._k.variable(leaf.address))
            return self._k.variable(self._value(leaf))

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
                return self._index(array, self.visit(first))
        element = self._index(array, index := self.visit(node.slice))
        if array.pitch and type(index) is not tuple:
            return element
        value = self._k.load(element.of, element.address, read_only=False)
        return self._k.cvt(F64 if element.of.kind == "float" else S64, value)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        k, operand = self._k, self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return k.logic("not", self._value(operand))
        if not isinstance(node.op, ast.USub):
            return self.generic_visit(node)
        if not isinstance(operand, Value):
            return -operand
        return k.neg(operand) if operand.type is F64 else k.sub(self._value(0), operand)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if type(node.op) not in _ARITHMETIC:
            return self.generic_visit(node)
        (name, fold), a, b = (
            _ARITHMETIC[type(node.op)],
            self.visit(node.left),
            self.visit(node.right),
        )
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return fold(a, b)
        a, b = self._alike(a, b, real=isinstance(node.op, ast.Div))
        if isinstance(node.op, ast.FloorDiv) and a.type is F64:
            return self.generic_visit(node)
        return getattr(self._k, name)(a, b)

    def visit_Compare(self, node: ast.Compare) -> Value:
        flags, operands = [], map(self.visit, [node.left, *node.comparators])
        for op, pair in zip(node.ops, pairwise(operands), strict=True):
            name, swapped = _COMPARISONS[type(op)]
            flags.append(self._k.compare(name, *self._alike(*pair)[:: -1 if swapped else 1]))
        return reduce(partial(self._k.logic, "and"), flags)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        k, result = self._k, self._k.register(PRED)
        with k.block() as leave:
            for operand in node.values:
                k.assign(result, self._value(self.visit(operand)))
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
        if function in HELPERS:
            return _Call(k, function).run(*arguments)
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

    def _index(self, array: _Array, index: Any) -> _Array:
        """The array from that element on; or that line of one with two axes."""
        for place in index if type(index) is tuple else [index]:
            if isinstance(place, int) and place < 0:
                raise TypeError(f"{self._function.__name__}: cannot index from the end")
            stride = array.pitch or array.of.size
            address = self._k.index(array.address, self._k.cvt(U64, self._value(place)), stride)
            array = _Array(address, array.of, None)
        return array

    def _alike(self, *operands: Any, real: bool = False) -> list[Value]:
        values = list(map(self._value, operands))
        real = real or any(value.type.kind == "float" for value in values)
        return [self._k.cvt(F64, value) if real else value for value in values]

    def _value(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, bool):
            return self._k.compare("ne", immediate(S64, int(value)), 0)
        return immediate(F64 if isinstance(value, float) else S64, value)
