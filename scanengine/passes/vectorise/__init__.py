"""Turning the loop over the members of a `vmap` into the program that one would write with a batch axis.

Note [Members]
    `vmap` is written as a loop over its members, so checks, random draws and derivatives give each its own
    with no rule for it. This pass comes after all three. So what a member computes in a branch or a step
    that it does not take is harmless: only guards, the ends of loops and sums over members need a mask.

    A loop that holds something with no batched form stays a loop, which is slower and as right.
"""

from __future__ import annotations

from collections.abc import Sequence

from scanengine.graph.node import Value
from scanengine.graph.walk import ancestors
from scanengine.ops.elementwise import elementwise
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import assume, spread
from scanengine.ops.scan import Carry, Scan
from scanengine.passes.dead_code import eliminate_dead_code
from scanengine.passes.last_rows import read_last_rows
from scanengine.passes.rewrite import PassTarget, Roots, has_loops, rewrite_loops
from scanengine.passes.vectorise.blocks import Vectoriser
from scanengine.passes.vectorise.members import Members, Unbatchable, any_of, is_token
from scanengine.passes.vectorise.totals import Totals, flag_of


def vectorise(roots: Roots, target: PassTarget) -> Roots:
    nodes = ancestors(roots, bodies=True) if has_loops(roots) else []
    if not any(isinstance(node.op, Scan) and node.op.is_batch for node in nodes):
        return roots
    return eliminate_dead_code(
        read_last_rows(eliminate_dead_code(rewrite_loops(roots, _vectorised), target), target), target
    )


def _vectorised(loop: Scan) -> Sequence[Value] | None:
    try:
        return _all_at_once(loop) if loop.is_batch else None
    except Unbatchable:
        return None


def _all_at_once(loop: Scan) -> Sequence[Value]:
    totals = Totals(loop, members := Members(loop))
    carries = [c for c in loop.carries if not (is_token(c.current) or c.next is c.current)]
    sums = {carry: totals.terms_of(carry) for carry in carries if carry.current.is_float}
    others = [carry for carry in carries if sums.get(carry) is None]
    read = [stack.value for stack in loop.stacks] + [flag_of(carry) or carry.next for carry in others]
    read += [x for terms in sums.values() for term in terms or () for x in term.operands()]
    if totals.reached_by(carries).intersection(read):
        raise Unbatchable("a member reads what an earlier one left")

    vectoriser = Vectoriser(members, totals)
    place = vectoriser.run(loop)

    def final(carry: Carry) -> Value:
        if carry not in carries:
            return members.value(carry.next)
        if (terms := sums.get(carry)) is not None:
            return assume(vectoriser.sums.added(carry.initial, terms, place), carry.current.shape)
        if flag := flag_of(carry):
            return elementwise("or", carry.initial, any_of(spread(members.rows(flag), loop.length)))
        raise Unbatchable("only the last member counts")

    stacked = (spread(members.rows(stack.value), loop.length) for stack in loop.stacks)
    return (*map(final, loop.carries), *stacked, from_size(loop.length))
