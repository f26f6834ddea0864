"""Orders a formula's nodes so that few values are alive at once."""

from collections.abc import Sequence

from ptxexpr.ir import Node


def schedule(nodes: Sequence[Node], root: int) -> list[Node]:
    """The nodes that `root` needs, depth first and with the needier operand first.

    A node's need is its Sethi-Ullman number: the registers that its subtree takes. Without
    sharing that is at most log2(nodes) + 2, however deep the formula is.
    """
    needs: list[int] = []
    for _, operands, _ in nodes:
        if len(operands) == 2:  # the usual case, spelt out for speed
            a, b = needs[operands[0]], needs[operands[1]]
            needs.append(a + 1 if a == b else max(a, b))
        else:
            ranked = sorted([needs[operand] for operand in operands], reverse=True)
            needs.append(max([need + held for held, need in enumerate(ranked)], default=1))

    ordered: list[Node] = []
    places: dict[int, int] = {}
    stack = [root]
    while stack:
        index = stack[-1]
        code, operands, value = nodes[index]
        if waiting := [operand for operand in reversed(operands) if operand not in places]:
            stack += sorted(waiting, key=needs.__getitem__)
        elif stack.pop() not in places:
            places[index] = len(ordered)
            ordered.append((code, tuple([places[operand] for operand in operands]), value))
    return ordered
