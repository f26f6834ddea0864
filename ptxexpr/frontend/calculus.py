"""Write out derivatives, sums, products and substitutions, for real values of the symbols.

`doit` would not do. It leaves the derivatives of `Abs`, `floor` and the like unfinished, and its
closed forms have poles that the sums do not, as (1 - x**n)/(1 - x) has.
"""

from collections.abc import Callable

import sympy
from sympy.codegen import numpy_nodes
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement

from ptxexpr.errors import FormulaError, LimitError
from ptxexpr.frontend.orthogonal import INERT, associated_legendre
from ptxexpr.frontend.sympy_graph import Expr

UNEVALUATED = (sympy.Derivative, sympy.Subs, sympy.Sum, sympy.Product, sympy.assoc_legendre)
ELEMENTS = (sympy.Indexed, MatrixElement)
_MAX_TERMS = 100_000


def name_of(symbol: Expr) -> str:
    """Return the name of a symbol, or of an element such as `a[0, 1]`."""
    if not isinstance(symbol, ELEMENTS):
        return str(symbol.name)
    base, *indices = symbol.args
    if not isinstance(base, sympy.IndexedBase | sympy.MatrixSymbol):
        raise FormulaError(f"unsupported element of a {type(base).__name__}; use .as_explicit()")
    if not all(index.is_Integer for index in indices):
        raise FormulaError(f"the indexes of {base.name} must be fixed whole numbers")
    return f"{base.name}[{', '.join(map(str, indices))}]"


def written_out(expr: Expr) -> Expr:
    """Return an equal expression with no `UNEVALUATED` part, but for unknown functions' own."""
    try:
        return _write_out(expr.replace(lambda x: type(x) in INERT, _inert))
    except RecursionError:
        raise LimitError(f"the {type(expr).__name__} is nested too deeply for sympy") from None


def _inert(call: Expr) -> Expr:
    return INERT[type(call)](*call.args)


def _write_out(expr: Expr) -> Expr:
    found, walk = {}, sympy.preorder_traversal(expr)
    for node in walk:
        if isinstance(node, UNEVALUATED):
            walk.skip()
            if node not in found:
                found[node] = _evaluate(node)
    return expr.xreplace(found)


def _evaluate(node: Expr) -> Expr:
    if isinstance(node, sympy.assoc_legendre):
        return _write_out(associated_legendre(node))
    if isinstance(node, sympy.Subs):
        pairs = zip(node.variables, map(_write_out, node.point), strict=True)
        return _write_out(node.expr).subs(list(pairs), simultaneous=True)
    if not isinstance(node, sympy.Derivative):
        return _series(node)
    expr = _write_out(node.expr)
    for variable, count in node.variable_count:
        if not count.is_Integer:
            raise FormulaError("the order of a Derivative must be a fixed whole number")
        for _ in range(count):
            expr = _differentiate(expr, variable)
    return expr


def _series(node: Expr) -> Expr:
    """Write out the outermost index of a sum or a product. A reversed range is as in sympy."""
    kind, (*inner, (index, low, high)) = type(node), node.limits
    if (high - low).is_infinite:
        raise FormulaError(f"the {kind.__name__} is infinite; call .doit() on it first")
    if not (high - low).is_Integer:
        # Any other closed form may cancel, as that of a geometric series does near a ratio of 1.
        closed, limits = node.doit(), (high - low).free_symbols
        if closed.has(kind, sympy.Piecewise) or not closed.is_polynomial(*limits):
            raise FormulaError(
                f"the {kind.__name__} has no closed form that is a polynomial in its limits, so "
                "they must be fixed whole numbers"
            )
        return _write_out(closed)
    if abs(count := int(high - low) + 1) > _MAX_TERMS:
        raise LimitError(f"the {kind.__name__} has more than the limit of {_MAX_TERMS:,} terms")
    body = kind(node.function, *inner) if inner else node.function
    # `xreplace` is much faster, but knows nothing of bound variables.
    substitute = body.subs if body.has(*UNEVALUATED, sympy.Integral) else body.xreplace
    offsets = range(min(count, 0), max(count, 0))
    terms = [_write_out(substitute({index: low + offset})) for offset in offsets]
    sign = -1 if count < 0 else 1
    return sign * sympy.Add(*terms) if kind is sympy.Sum else sympy.Mul(*terms) ** sign


def _differentiate(expr: Expr, variable: Expr) -> Expr:
    if rule := _DERIVATIVES.get(type(expr)):
        return rule(*expr.args, *(_differentiate(operand, variable) for operand in expr.args))
    if isinstance(expr, AppliedUndef | sympy.Derivative | sympy.Subs):
        return expr.diff(variable)
    # Unless it knows that they are real, sympy takes Abs(x)' to be 0/0 at 0.
    reals, walk = {}, sympy.preorder_traversal(sympy.Tuple(expr, variable))
    for node in walk:
        if isinstance(node, (sympy.Symbol, *ELEMENTS)):
            walk.skip()
            name_of(node)  # which refuses p[k], as it may or may not be p[0]
            if not node.is_extended_real:
                reals[node] = sympy.Dummy(real=True)
        elif isinstance(node, sympy.MatrixExpr):
            raise FormulaError("a Derivative cannot hold a whole matrix; use .as_explicit()")
    # Its derivative of asech has the wrong sign below -1.
    real = expr.xreplace(reals).replace(sympy.asech, lambda z: sympy.acosh(1 / z, evaluate=False))
    result = real.diff(variable.xreplace(reals))
    result = result.xreplace({dummy: node for node, dummy in reals.items()})
    is_stuck = isinstance(result, sympy.Derivative) and type(result.expr) is type(expr)
    return result if is_stuck else _write_out(result)


def _re(z: Expr) -> Expr:
    return sympy.re(z, evaluate=False)


def _im(z: Expr) -> Expr:
    return sympy.im(z, evaluate=False)


def _sign_derivative(z: Expr, dz: Expr) -> Expr:
    if z.has(sympy.I):
        return sympy.I * sympy.sign(z) * _im(dz / z)
    return 2 * sympy.DiracDelta(z) * dz


def _larger(a: Expr, b: Expr, da: Expr, db: Expr) -> Expr:
    return sympy.Heaviside(a - b) * da + sympy.Heaviside(b - a) * db


# The derivatives that sympy leaves unevaluated, from a function's arguments and then theirs.
_DERIVATIVES: dict[type, Callable[..., Expr]] = {
    sympy.re: lambda z, dz: dz if dz.is_Rational else _re(dz),
    sympy.im: lambda z, dz: sympy.S.Zero if dz.is_Rational else _im(dz),
    sympy.conjugate: lambda z, dz: sympy.conjugate(dz),
    sympy.arg: lambda z, dz: _im(dz / z),
    sympy.sign: _sign_derivative,
    sympy.floor: lambda x, dx: sympy.S.Zero,
    sympy.ceiling: lambda x, dx: sympy.S.Zero,
    sympy.frac: lambda x, dx: dx,
    sympy.Mod: lambda a, b, da, db: da - sympy.floor(a / b) * db,
    sympy.UnevaluatedExpr: lambda x, dx: dx,
    numpy_nodes.maximum: _larger,
    numpy_nodes.minimum: lambda a, b, da, db: _larger(b, a, da, db),
}
