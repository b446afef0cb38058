"""Finding out before a loop that no step will take a branch, so that its invariant work need not run."""

from __future__ import annotations

from collections.abc import Sequence

from scanengine.graph.dtypes import BOOL, INDEX
from scanengine.graph.node import Value
from scanengine.graph.sizes import at_most, product
from scanengine.graph.walk import ancestors
from scanengine.ops.control import cond
from scanengine.ops.elementwise import cast, elementwise
from scanengine.ops.leaves import constant
from scanengine.ops.movement import reshape
from scanengine.ops.predicates import Branch
from scanengine.ops.reduce import reduce
from scanengine.ops.regions import regions_of
from scanengine.ops.scan import Scan
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_loops
from scanengine.passes.time_batching import VIEWS, TimeBatcher

_CHEAP = 1024
"""Work on so few elements costs no more than to look through the steps."""


def foresee_branches(roots: Roots, target: PassTarget) -> Roots:
    """A condition that no carry reaches becomes "it holds at some step, and it holds at this one"."""
    return rewrite_loops(roots, _foresee)


def _foresee(loop: Scan) -> Sequence[Value] | None:
    outside = regions_of(loop.step_results(), loop.scope).outside
    branches = [(branch, x) for x, needed in outside.items() for branch in needed.common]
    if not branches or loop.stop is not None or not loop.may_stack:
        return None
    batcher = TimeBatcher(loop)
    wanted = dict.fromkeys(b for b, x in branches if b.condition in batcher.possible and _is_costly(x))
    conditions: dict[Value, Value] = {}
    for branch in wanted:
        old = branch.condition
        assert isinstance(old, Value)
        now = conditions.get(old, old)
        both = cond(_at_some_step(branch, batcher), now if branch.taken else _not(now), constant(False))
        conditions[old] = both if branch.taken else _not(both)
    return loop.substituted(conditions).run().flat() if conditions else None


def _not(flag: Value) -> Value:
    return cond(flag, constant(False), constant(True))


def _at_some_step(branch: Branch, batcher: TimeBatcher) -> Value:
    assert isinstance(branch.condition, Value)
    taken = elementwise("equal", batcher.of(branch.condition), branch.taken)
    return cast(reshape(reduce("sum", cast(taken, INDEX), [0]), ()), BOOL)


def _is_costly(x: Value) -> bool:
    work = (node for node in ancestors([x]) if not isinstance(node.op, VIEWS))
    return any(not at_most(product(each.shape), _CHEAP) for node in work for each in node.inputs)
