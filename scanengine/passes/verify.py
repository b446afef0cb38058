"""The graph verifier. Ops trust their operands, so a bad rewrite would fail far away, or not at all.

It runs on the program as written and after every pass, while the environment variable `SWITCH` is 1.
The tests set that, and their subprocesses inherit it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.validity import SizesDisagree, same_type
from scanengine.graph.walk import ancestors, reachable
from scanengine.ops.annotations import Annotation
from scanengine.ops.control import Cond, Guard
from scanengine.ops.leaves import Input, Parameter

SWITCH = "_SCANENGINE_VERIFY"


class InvalidGraph(AssertionError):
    """A fault of the engine, never of the user's program."""


def is_verifying() -> bool:
    return os.environ.get(SWITCH) == "1"


def verify(
    roots: Sequence[Value], stage: str, *, before: Sequence[Value] | None = None, is_written: bool = False
) -> None:
    """Raise `InvalidGraph`, which names `stage`, unless the graph keeps every rule.

    `before` has the roots that a pass was given. Only a program as written may have annotations.
    """
    nodes = ancestors(roots, bodies=True)
    # A guard that is sure to fire may stand before the very sizes that it complains of.
    may_fail = any(
        isinstance(node.op, Guard) and isinstance(node.sizes[0], int) and node.sizes[0] for node in nodes
    )
    checked = set() if may_fail else {None, *_outside_branches(roots, nodes)}

    def refuse_any(problems: Iterable[str], node: Node | None = None) -> None:
        for problem in problems:
            if node in checked or not isinstance(problem, SizesDisagree):
                place = f"{node.op.label} at {node.origin.where()}: " if node else ""
                raise InvalidGraph(f"internal error: the graph is invalid {stage}: {place}{problem}")

    for node in nodes:
        refuse_any(_structure(node, is_written), node)
        refuse_any(node.op.problems(node), node)
    for node in ancestors(roots):
        if isinstance(node.op, Parameter):
            refuse_any(["it has escaped its loop"], node)
    if before is not None:
        refuse_any(_changes(before, roots))


def _outside_branches(roots: Sequence[Value], nodes: Sequence[Node]) -> set[Node]:
    """Sizes may clash in a branch that these very sizes keep from being taken."""
    edges = {
        node: [x.node for x in (node.inputs[:1] if isinstance(node.op, Cond) else node.operands)]
        + [x.node for x in node.op.body()]
        for node in nodes
    }
    return reachable((x.node for x in roots), edges)


def _structure(node: Node, is_written: bool) -> Iterator[str]:
    """What is wrong with `node`, whatever its op."""
    if isinstance(node.op, Guard if is_written else Annotation):
        yield "a guard comes only with compilation" if is_written else "an annotation is left"
    if any(x.node.serial >= node.serial for x in (*node.operands, *node.op.body())):
        yield "it is older than an operand, so serials are not a topological order"
    inherited = frozenset().union(*(x.node.scopes for x in node.operands))
    if node.scopes != node.op.scopes(inherited):
        yield "its scopes are not those of its operands"
    for scalar in scalars_in(node.sizes):
        if scalar.ndim or scalar.is_float:
            yield f"a size is read from {scalar!r}, which is no integer scalar"
    for value in node.outputs:
        if any(isinstance(size, int) and size < 0 for size in value.shape):
            yield SizesDisagree(f"{value!r} has a negative size")
        if not all(scalar.node.scopes <= node.scopes for scalar in scalars_in(value.shape)):
            yield f"the shape of {value!r} is known only inside a loop"


def _changes(before: Sequence[Value], after: Sequence[Value]) -> Iterator[str]:
    if len(before) != len(after):
        yield f"{len(before)} roots have become {len(after)}"
    for at, (old, new) in enumerate(zip(before, after, strict=True)):
        yield from same_type(f"root {at}", new.type, old.type)
    known = set(ancestors(before))
    for node in ancestors(after):
        if isinstance(node.op, Input) and node not in known:
            yield f"{node.outputs[0]!r} is a new input"
