"""Choosing which updates are made in place, and changing the program to suit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scanengine.graph.node import Value
from scanengine.graph.origin import inherit
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import at_most, product
from scanengine.graph.walk import ancestors
from scanengine.lowering.backend import Computation
from scanengine.ops.leaves import new_input
from scanengine.runtime.in_place.footprints import Tracking, recipe_for_box
from scanengine.runtime.in_place.versions import FromSpares, versions_of
from scanengine.runtime.in_place.writes import (
    UpdateRecipe,
    chain_of_writes,
    is_read_on_the_way,
    is_worth_patching,
    recipe_for_chain,
)

SMALL_BYTES = 32 * 1024
"""A variable up to this size is copied, which spares compiling and running a second program."""


class InPlaceUpdate(NamedTuple):
    """An update that is made in place."""

    output: int
    input: int
    recipe: UpdateRecipe
    needs_spare: bool
    """Whether the program makes the writes itself."""


def plan_updates(
    computation: Computation, updates: Mapping[int, int]
) -> tuple[Computation, list[InPlaceUpdate]]:
    """`updates` has, for each output that is one, the position of its variable among the inputs.

    The new program takes the spares after its inputs. It gives the outputs that were not chosen, and
    then the operands of each recipe.
    """
    variables = {
        output: x
        for output, at in updates.items()
        if not at_most(product((x := computation.inputs[at]).shape) * x.dtype.itemsize, SMALL_BYTES)
    }
    tracked, boxed = _with_boxes(computation, variables)
    recipes = boxed | _for_chains(tracked, variables)
    choices = [InPlaceUpdate(output, updates[output], *recipes[output]) for output in sorted(recipes)]
    return (_with_choices(tracked, choices) if choices else computation), choices


def _rebuilt(computation: Computation, rebuilder: Rebuilder) -> Computation:
    token = computation.token and rebuilder.run([computation.token])[0]
    return computation._replace(token=token, outputs=rebuilder.run(computation.outputs))


def _with_boxes(
    computation: Computation, variables: Mapping[int, Value]
) -> tuple[Computation, dict[int, tuple[UpdateRecipe, bool]]]:
    updates = computation.outputs
    versions = {
        at: found
        for at, x in variables.items()
        if chain_of_writes(x, updates[at]) is None and (found := versions_of(x, updates[at]))
    }
    recipes = {}
    if versions:
        computation = _rebuilt(computation, tracking := Tracking(set[Value]().union(*versions.values())))
        for at in versions:
            with inherit(updates[at].node.origin):
                if any(box := tracking.box(updates[at])):
                    recipes[at] = recipe_for_box(box, variables[at]), True
    return computation, recipes


def _for_chains(
    computation: Computation, variables: Mapping[int, Value]
) -> dict[int, tuple[UpdateRecipe, bool]]:
    recipes, reads = {}, Counter[Value]()
    for at, variable in variables.items():
        chain = chain_of_writes(variable, computation.outputs[at])
        if chain and is_worth_patching(chain, variable):
            reads = reads or _reads(computation.roots)
            with inherit(chain[-1].origin):
                recipes[at] = recipe_for_chain(chain, variable), is_read_on_the_way(chain, reads)
    return recipes


def _reads(roots: Sequence[Value]) -> Counter[Value]:
    return Counter([*roots, *(x for node in ancestors(roots, bodies=True) for x in node.operands)])


def _with_choices(computation: Computation, choices: Sequence[InPlaceUpdate]) -> Computation:
    inputs, token, old, *_ = computation
    written = {inputs[each.input]: old[each.output] for each in choices if each.needs_spare}
    chosen = {each.output for each in choices}
    outputs = (
        *(x for at, x in enumerate(old) if at not in chosen),
        *(x for each in choices for x in each.recipe.operands),
        *written.values(),
    )
    spares = {}
    for x in written:
        with inherit(x.node.origin):
            spares[x] = new_input(*x.type, x.name)
    computation = Computation((*inputs, *spares.values()), token, outputs, len(spares))
    versions = {x for pair in written.items() for x in versions_of(*pair)}
    return _rebuilt(computation, FromSpares(versions, spares)) if spares else computation
