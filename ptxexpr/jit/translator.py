"""The front end that compiles loops from their Python source, for the host and for the GPU.

It takes a subset of Python, whose results have the same bits as Python's:

- Numbers are integers, float64 and bool, and a name keeps the type that it first gets. `and` and
  `or` give a bool.
- On the host an integer has 64 bits. On the GPU it has 32, which takes half the instructions, and
  must fit in them; unless it comes from an array of int64, from a larger constant, or from `<<`.
  There `//` and `%` are only for numbers that are not negative.
- Arrays are indexed from 0, never from the end, are sliced as `array[first:]`, and have no bounds
  checks. Only a whole array has a `len`.
- Tuples are taken apart, and calls of helpers are inlined. Only a constant tuple of bytes can have
  an index that is not constant.

Anything else raises `TypeError`.
"""

import ast
import builtins
import functools
import math
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ptxexpr.jit.builder import Array, Binary, Builder, Comparison, Jump, Type, Value, map_leaves
from ptxexpr.jit.loops import HELPERS
from ptxexpr.util import sources

# For some functions, what emits a call. It is given the `Call` that makes it, and the arguments.
Intrinsics: TypeAlias = Mapping[object, Callable[..., Any]]

_FLOATS = Type.FLOAT32, Type.FLOAT64
_ARITHMETIC: dict[type[ast.AST], tuple[Binary, Callable[[Any, Any], Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floordiv", operator.floordiv),
    ast.Mod: ("mod", operator.mod),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.BitXor: ("xor", operator.xor),
    ast.LShift: ("shl", operator.lshift),
    ast.RShift: ("shr", operator.rshift),
}
# With whether the operands are swapped.
_COMPARISONS: dict[type[ast.AST], tuple[Comparison, bool]] = {
    ast.Lt: ("lt", False),
    ast.LtE: ("le", False),
    ast.Gt: ("lt", True),
    ast.GtE: ("le", True),
    ast.Eq: ("eq", False),
    ast.NotEq: ("ne", False),
}


@functools.cache
def _definition(function: Callable[..., Any]) -> tuple[ast.FunctionDef, Counter[str]]:
    """Return a function's syntax tree, and the number of definitions of each name in it."""
    [definition] = ast.parse(sources.text_of(function)).body
    assert isinstance(definition, ast.FunctionDef)
    names = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
    stores = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    return definition, stores + Counter(parameter.arg for parameter in definition.args.args)


class Call(ast.NodeVisitor):
    """One inlined call of a function.

    An expression gives a `Value`, an `Array`, a constant Python object, or a tuple of those.
    """

    def __init__(self, k: Builder, function: Callable[..., Any], intrinsics: Intrinsics) -> None:
        self._k, self._function, self._intrinsics = k, function, intrinsics
        self._definition, self._stores = _definition(function)
        self._locals: dict[str, Any] = {}
        self._names = ChainMap(self._locals, function.__globals__, vars(builtins))
        self._loops: list[tuple[Jump, Jump]] = []  # the jumps of `break` and `continue`

    def run(self, *arguments: Any) -> Any:
        """Emit the body, and return what it returns."""
        self._k.comment(self._definition.name)
        for parameter, argument in zip(self._definition.args.args, arguments, strict=True):
            unchanged = self._stores[parameter.arg] == 1
            self._locals[parameter.arg] = argument if unchanged else self._variables(argument)
        with self._k.block() as self._return:
            self._run(self._definition.body)
        return self._locals.get("return")

    def generic_visit(self, node: ast.AST) -> Any:
        raise self._error(f"cannot compile {ast.unparse(node)!r}")

    def _error(self, problem: str) -> TypeError:
        return TypeError(f"{self._function.__name__}: {problem}")

    # Statements

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = _copy(self._k.snapshot, self.visit(node.value))  # so that a, b = b, a swaps
        for target in node.targets:
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_Return(self, node: ast.Return) -> None:
        if node.value and (value := self.visit(node.value)) is not None:
            self._bind("return", value)
        self._return()

    def visit_If(self, node: ast.If) -> None:
        self._branch(node.test, partial(self._run, node.body), partial(self._run, node.orelse))

    def visit_For(self, node: ast.For) -> None:
        if isinstance(node.iter, ast.Tuple) and not node.orelse:
            items = _copy(self._k.snapshot, self.visit(node.iter))
            self._stores = self._stores + self._stores  # as the body is unrolled
            with self._k.block() as leave:
                for item in items:
                    self._assign(node.target, item)
                    self._iteration(node, leave)
            return
        first, stop, step = self._range(node.iter)
        counter, end = self._variables(tuple(self._promote(first, stop)))
        ascending = (counter, end) if step > 0 else (end, counter)
        with self._loop(node, partial(self._k.compare, "lt", *ascending)) as leave:
            self._assign(node.target, counter)
            self._iteration(node, leave)
            step = self._k.constant(counter.type, step)
            self._k.assign(counter, self._k.binary("add", counter, step))

    def visit_While(self, node: ast.While) -> None:
        with self._loop(node, lambda: self._flag(self.visit(node.test))) as leave:
            self._iteration(node, leave)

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
    def _loop(self, node: ast.For | ast.While, condition: Callable[[], Value]) -> Iterator[Jump]:
        """Emit a loop around the block, and give what leaves it.

        The test is repeated at the bottom. Without code there, ptxas sends each branch of the body
        straight to the top, and a warp's threads never reconverge.
        """
        if node.orelse:
            self.generic_visit(node)
        with self._k.when(condition()), self._k.block(repeat=True) as leave:
            yield leave
            with self._k.when(self._k.unary("not", condition())):
                leave()

    def _iteration(self, node: ast.For | ast.While, leave: Jump) -> None:
        with self._k.block() as skip:
            self._loops.append((leave, skip))
            self._run(node.body)
            self._loops.pop()

    def _branch(self, test: ast.expr, yes: Callable[[], None], no: Callable[[], None]) -> None:
        if not isinstance(condition := self.visit(test), Value | Array):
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
                element = self.element(self.visit(array), self.visit(index))
                number = self.number(self._flag(value) if element.dtype.kind == "b" else value)
                if number.type in _FLOATS and element.dtype.kind != "f":
                    raise self._error(f"cannot store a float in {ast.unparse(target)}")
                self._k.store(element, number)
            case _:
                self.generic_visit(target)

    def _bind(self, name: str, value: Any) -> None:
        def assign(variable: Any, new: Any) -> None:
            if isinstance(variable, Array):
                if not _can_hold(variable, new):
                    raise self._error(f"{name} cannot become another kind of array")
                assign(variable.address, new.address)
                map_leaves(assign, variable.lengths, new.lengths[: len(variable.lengths)])
                map_leaves(assign, variable.strides, new.strides)
                return
            if (new := self._value(new)).type is Type.INT32 and variable.type is Type.INT64:
                new = self._k.convert(Type.INT64, new)
            if new.type is not variable.type:
                raise self._error(f"{name} is {variable.type.value}, not {new.type.value}")
            self._k.assign(variable, new)

        if name in self._locals:
            map_leaves(assign, self._locals[name], value)
        elif self._stores[name] == 1:
            self._locals[name] = _copy(self._k.variable, value)
        else:
            self._locals[name] = self._variables(value)

    def _variables(self, value: Any) -> Any:
        """Copy a value to new variables, its constants too."""

        def unfix(leaf: Any) -> Any:
            return replace(leaf, fixed=False) if isinstance(leaf, Array) else self._value(leaf)

        return _copy(self._k.variable, map_leaves(unfix, value))

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self._names[node.id]

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return getattr(self.visit(node.value), node.attr)

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return self._items(node.elts)

    def _items(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            items += self.visit(node.value) if isinstance(node, ast.Starred) else [self.visit(node)]
        return tuple(items)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        array = self.visit(node.value)
        match node.slice:
            case ast.Slice(ast.expr() as first, None, None) if not array.strides:
                return self._index(array, (self.visit(first),))
        index = self.visit(node.slice)
        if not isinstance(array, Array):
            return self._k.lookup(bytes(array), index) if isinstance(index, Value) else array[index]
        indices = index if type(index) is tuple else (index,)
        rest = self._index(array, indices)
        return rest if len(indices) <= len(array.strides) else self._k.load(rest)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return self._k.unary("not", self._flag(operand))
        if not isinstance(node.op, ast.USub):
            return self.generic_visit(node)
        return self._negate(operand) if isinstance(operand, Value) else -operand

    def _negate(self, x: Value) -> Value:
        if x.type in _FLOATS:
            return self._k.unary("neg", *self._promote(x))
        return self._k.binary("sub", *self._promote(0, x))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if type(node.op) not in _ARITHMETIC:
            return self.generic_visit(node)
        name, fold = _ARITHMETIC[type(node.op)]
        a, b = self.visit(node.left), self.visit(node.right)
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return fold(a, b)
        a, b = self._promote(a, b, real=name == "div")
        if a.type is Type.FLOAT64 and name not in ("add", "sub", "mul", "div"):
            return self.generic_visit(node)
        return self._k.binary(name, a, b)

    def visit_Compare(self, node: ast.Compare) -> Any:
        pairs = pairwise(map(self.visit, [node.left, *node.comparators]))
        first, *rest = (self._compare(op, *pair) for op, pair in zip(node.ops, pairs, strict=True))
        return reduce(lambda a, b: self._k.binary("and", self._flag(a), self._flag(b)), rest, first)

    def _compare(self, op: ast.cmpop, a: Any, b: Any) -> Any:
        k = self._k
        if isinstance(op, ast.In | ast.NotIn):
            matches = (k.compare("eq", *self._promote(a, x)) for x in b)
            found = reduce(partial(k.binary, "or"), matches)
            return found if isinstance(op, ast.In) else k.unary("not", found)
        if type(op) not in _COMPARISONS:
            raise self._error("cannot compile 'is'")
        name, swapped = _COMPARISONS[type(op)]
        a, b = (b, a) if swapped else (a, b)
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return getattr(operator, name)(a, b)
        return k.compare(name, *self._promote(a, b))

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        k, result = self._k, self._k.variable(self._flag(self.visit(node.values[0])))
        with k.block() as leave:
            for operand in node.values[1:]:
                with k.when(result if isinstance(node.op, ast.Or) else k.unary("not", result)):
                    leave()
                k.assign(result, self._flag(self.visit(operand)))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        name = f"the choice on line {node.lineno} at column {node.col_offset}"

        def take(arm: ast.expr) -> None:
            self._bind(name, self.visit(arm))

        self._branch(node.test, partial(take, node.body), partial(take, node.orelse))
        return self._locals.pop(name)

    def visit_Call(self, node: ast.Call) -> Any:
        k, function, arguments = self._k, self.visit(node.func), self._items(node.args)
        if node.keywords:
            return self.generic_visit(node)
        if function in self._intrinsics:
            return self._intrinsics[function](self, *arguments)
        if function in HELPERS:
            return Call(k, function, self._intrinsics).run(*arguments)
        if isinstance(function, type) and issubclass(function, tuple):
            return function(*arguments)
        if function in (min, max) and len(arguments) > 1:
            return reduce(partial(self._extreme, function), arguments)
        if function is len and arguments[0].lengths:
            return arguments[0].lengths[0]
        if function is bool:
            return self._flag(*arguments)
        if function is int:
            [number] = self._promote(*arguments)
            return k.convert(k.integer, number) if number.type is Type.FLOAT64 else number
        if function is abs and (number := self.number(*arguments)).type not in _FLOATS:
            return self._extreme(max, number, self._negate(number))
        of_a_float: dict[object, Callable[[Value], Value]] = {
            float: lambda x: x,
            np.float32: partial(k.convert, Type.FLOAT32),
            abs: partial(k.unary, "abs"),
            math.sqrt: partial(k.unary, "sqrt"),
            math.isfinite: lambda x: k.compare("lt", k.unary("abs", x), self._value(math.inf)),
        }
        if function not in of_a_float:
            return self.generic_visit(node)
        return of_a_float[function](*self._promote(*arguments, real=True))

    def _extreme(self, function: object, first: Any, second: Any) -> Value:
        """Emit `min` or `max`. As in Python, the first wins a tie or a comparison with NaN."""
        a, b = self._promote(first, second)
        return self._k.select(self._k.compare("lt", *((b, a) if function is min else (a, b))), b, a)

    def element(self, array: Array, index: Any) -> Array:
        """Return the array from one element on, to write that element."""
        indices = index if type(index) is tuple else (index,)
        if not array.writable or len(indices) <= len(array.strides):
            raise self._error("can only write one element of a writable array")
        return self._index(array, indices)

    def _index(self, array: Array, indices: tuple[Any, ...]) -> Array:
        """Return a row, or the rest of the last axis if there is an index for every axis."""
        if len(indices) > len(array.strides) + 1:
            raise self._error("an array has too many indices")
        for index in indices:
            if isinstance(index, int) and index < 0:
                raise self._error("cannot index from the end")
            if (number := self.number(index)).type in _FLOATS:
                raise self._error("an index must be an integer")
            address = self._k.offset(array, number)
            array = Array(address, array.dtype, (), array.strides[1:], array.writable)
        return array

    def _promote(self, *operands: Any, real: bool = False) -> list[Value]:
        """Convert numbers to their common type, which is float64 if `real`."""
        values = list(map(self.number, operands))
        types = [value.type for value in values]
        if real or Type.FLOAT64 in types or Type.FLOAT32 in types:
            to = Type.FLOAT64
        else:
            to = Type.INT64 if Type.INT64 in types else Type.INT32
        return [value if value.type is to else self._k.convert(to, value) for value in values]

    def number(self, operand: Any) -> Value:
        """Return a constant or a `Value` as a `Value` that is not a bool."""
        if (value := self._value(operand)).type is Type.BOOL:
            return self._k.select(value, self._value(1), self._value(0))
        return value

    def _flag(self, operand: Any) -> Value:
        if (value := self._value(operand)).type is Type.BOOL:
            return value
        return self._k.compare("ne", value, self._k.constant(value.type, 0))

    def _value(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, bool):
            return self._k.constant(Type.BOOL, value)
        if isinstance(value, float):
            return self._k.constant(Type.FLOAT64, value)
        if not (isinstance(value, int) and -(2**63) <= value < 2**63):
            raise self._error(f"{value!r} is not a number of 64 bits")
        return self._k.constant(self._k.integer if abs(value) < 2**31 else Type.INT64, value)


def _copy(copy: Callable[[Value], Value], value: Any) -> Any:
    """Apply `copy` to each `Value` in an expression's result that may yet change."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Array) and not leaf.fixed:
            address, lengths, strides = map_leaves(copy, (leaf.address, leaf.lengths, leaf.strides))
            return Array(address, leaf.dtype, lengths, strides, leaf.writable)
        return copy(leaf) if isinstance(leaf, Value) else leaf

    return map_leaves(copy_leaf, value)


def _can_hold(variable: Array, new: object) -> bool:
    return (
        isinstance(new, Array)
        and (new.dtype, len(new.strides)) == (variable.dtype, len(variable.strides))
        and len(new.lengths) >= len(variable.lengths)
        and new.writable >= variable.writable
    )
