"""What the passes share: rebuilding that keeps shapes, and names the node where a rule fails."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from scanengine.graph.node import Node, Op, Value
from scanengine.graph.rebuild import Rebuilder, Rule
from scanengine.graph.walk import ancestors
from scanengine.ops.movement import assume
from scanengine.ops.scan import Scan

Roots = tuple[Value, ...]


class PassTarget(NamedTuple):
    """What passes may know of the device."""

    product_rows: int | None
    """From how many rows a product in a step is as fast as a batched one. None if it never is."""
    rematerialises: bool = False
    """Whether a loop over segments of a few steps each costs little more than one loop."""
    hoists_reductions: bool = False
    """Whether a reduction in a step makes threads wait for each other."""
    lanes: int = 64
    """How many independent elements it takes to keep it busy."""


class RewriteError(Exception):
    """A rule failed. The pipeline adds the name of the pass."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.op.label} at {node.origin.where()}")


class Rewriter(Rebuilder):
    """A replacement must have the shape that it replaces, and is made to spell it the same way."""

    keeps_scopes = True

    def __init__(self, rule: Rule | None = None, *, enter: Callable[[Value], bool] | None = None) -> None:
        super().__init__(None if rule is None else _keeping_shapes(rule), enter=enter)


def _keeping_shapes(rule: Rule) -> Rule:
    def guarded(node: Node) -> Value | Sequence[Value | None] | None:
        try:
            new = rule(node)
        except Exception as error:
            raise RewriteError(node) from error
        return assume(new, node.outputs[0].shape) if isinstance(new, Value) else new

    return guarded


def rewrite(roots: Iterable[Value], rule: Rule) -> Roots:
    return Rewriter(rule).run(roots)


def rewrite_ops(roots: Roots, matches: Callable[[Op], bool], rule: Rule) -> Roots:
    """Apply `rule` to the nodes whose op `matches`. Looking for one costs far less than a rewrite."""
    if not any(matches(node.op) for node in ancestors(roots, bodies=True)):
        return roots
    return rewrite(roots, lambda node: rule(node) if matches(node.op) else None)


def rewrite_loops(roots: Iterable[Value], rule: Callable[[Scan], Sequence[Value] | None]) -> Roots:
    """Apply `rule` to each loop, inner ones first. It returns all of the loop's results, or None."""
    if not has_loops(roots := tuple(roots)):
        return roots
    return rewrite(roots, lambda node: rule(node.op) if isinstance(node.op, Scan) else None)


_loopless: weakref.WeakSet[Value] = weakref.WeakSet()
"""Roots that have no loop under them. Most passes ask, and of the same roots."""


def has_loops(roots: Iterable[Value]) -> bool:
    """It stops at the first, and costs far less than a rewrite that finds none."""
    seen: set[Node] = set()
    pending = list(unknown := [x for x in roots if x not in _loopless])
    while pending:
        if (node := pending.pop().node) not in seen:
            if isinstance(node.op, Scan):
                return True
            seen.add(node)
            pending += node.operands
    _loopless.update(unknown)
    return False
