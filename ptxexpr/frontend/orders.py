"""Refuse a special function of an order that it does not have, where it would only give NaN."""

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.source import Errors, Source
from ptxexpr.ir.program import CODE, LATE, LITERAL, NUMBER, VARIABLE, Program
from ptxexpr.ops.registry import ORDERS
from ptxexpr.passes.const_fold import fold_constants


def check_orders(source: Source) -> Source:
    """Replace by NaN each formula with a constant order that is not supported; record its error."""
    if (program := source.program).late != LATE:
        return source
    codes, operands, values, starts = program.nodes
    errors: Errors = {}
    for name, orders in ORDERS.items():
        owners = program.owners(calls := np.flatnonzero(codes == CODE[name]))
        given = starts[owners] + operands[calls, 0]
        is_plain = np.isin(codes[given], (LITERAL, NUMBER)) & np.isin(values[given], orders)
        for formula, node in zip(owners[~is_plain].tolist(), calls[~is_plain], strict=True):
            order = _constants(program.between(formula, formula + 1)).get(operands[node, 0])
            if order is not None and not (order.is_integer() and int(order) in orders):
                errors[formula] = FormulaError(
                    f"the order of {name}, its first argument, must be a whole number from "
                    f"{orders[0]} to {orders[-1]}, not {order:g}"
                )
    return source.with_errors(errors) if errors else source


def _constants(formula: Program) -> dict[int, float]:
    """Return the value of each node of one formula that depends on no name and no macro."""
    [nodes], known = formula.formulas(), dict[int, float]()
    for i, (code, operands, value) in enumerate(nodes):
        if code in (LITERAL, NUMBER):
            known[i] = value
        elif code < VARIABLE and all(operand in known for operand in operands):
            a, b, c, *_ = *map(known.__getitem__, operands), 0.0, 0.0
            known[i] = fold_constants(code, a, b, c)
    return known
