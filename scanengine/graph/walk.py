"""Traversals. None of them recurses, so a graph may be of any depth."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from scanengine.graph.node import Node, Scope, Value

_Item = TypeVar("_Item", bound=Hashable)
by_serial = operator.attrgetter("serial")


def ancestors(
    roots: Iterable[Value], enter: Callable[[Value], bool] | None = None, *, bodies: bool = False
) -> list[Node]:
    """The nodes that `roots` are made from, in the order they were made.

    The walk stops at values that `enter` refuses. It goes inside loops only with `bodies`.
    """
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        node = value.node
        if node not in found and (enter is None or enter(value)):
            found.add(node)
            pending += node.operands
            if bodies:
                pending += node.op.body()
    return sorted(found, key=by_serial)


def block(roots: Iterable[Value], scope: Scope | None) -> list[Node]:
    """The ancestors of `roots` that lie directly in one loop's body, or with None in no loop."""
    return ancestors(roots, None if scope is None else lambda value: scope in value.node.scopes)


def users_in(nodes: Iterable[Node]) -> defaultdict[Value, list[Node]]:
    """For each value, those of `nodes` that read it, once each."""
    users: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in dict.fromkeys(node.operands):
            users[operand].append(node)
    return users


def reachable(starts: Iterable[_Item], edges: Mapping[_Item, Iterable[_Item]]) -> set[_Item]:
    """`starts`, and all that a path along `edges` leads to."""
    found = set(starts)
    pending = list(found)
    while pending:
        for item in edges.get(pending.pop(), ()):
            if item not in found:
                found.add(item)
                pending.append(item)
    return found


def reversed_edges(edges: Mapping[_Item, Iterable[_Item]]) -> dict[_Item, list[_Item]]:
    result: dict[_Item, list[_Item]] = {}
    for source, targets in edges.items():
        for target in targets:
            result.setdefault(target, []).append(source)
    return result


def demand_order(
    roots: Iterable[Value], is_inside: Callable[[Node], bool], operands: Callable[[Node], Sequence[Value]]
) -> list[Node]:
    """The nodes of a block, each as late as it can be: all that one operand needs, then the next."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root.node, False) for root in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in seen and is_inside(node):
            seen.add(node)
            pending.append((node, True))
            pending += [(operand.node, False) for operand in reversed(operands(node))]
    return order
