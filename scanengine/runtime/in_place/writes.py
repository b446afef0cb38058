"""Updates that are a plain chain of writes, which can be made after the call from their operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from scanengine.graph.node import Node, Value, apply, scalars_in
from scanengine.graph.origin import inherit
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import at_most, dim, product, total
from scanengine.ops.gather import Scatter, gather, scatter
from scanengine.ops.leaves import new_input
from scanengine.ops.movement import Reshape, Transpose, assume
from scanengine.ops.slices import SetSlice, set_slice, take_slice, window_of


class UpdateRecipe(NamedTuple):
    """How to bring a variable's old array up to date, apart from the program that decides the update."""

    operands: Sequence[Value]
    """What that program must give for it."""
    inputs: Sequence[Value]
    """One for each operand, with dims of its own; the new array, if that is needed; and the old array."""
    result: Value


def is_write(node: Node) -> bool:
    return isinstance(node.op, SetSlice | Scatter)


def chain_of_writes(variable: Value, update: Value) -> list[Node] | None:
    """The writes and changes of layout that lead from `variable` to `update`, if nothing else does."""
    chain = []
    while update is not variable:
        if not isinstance(update.op, SetSlice | Scatter | Reshape | Transpose):
            return None
        chain.append(update.node)
        update = update.inputs[0]
    return chain[::-1]


def is_worth_patching(chain: Sequence[Node], variable: Value) -> bool:
    """Whether the parts, which are copied twice, may be less than half of the array."""
    parts = [node.inputs[1] for node in chain if is_write(node)]
    is_large = at_most(product(variable.shape), 2 * total(product(part.shape) for part in parts))
    links = {variable, *(node.outputs[0] for node in chain)}
    return bool(parts) and not is_large and all(links.isdisjoint(node.inputs[1:]) for node in chain)


def is_read_on_the_way(chain: Sequence[Node], reads: Mapping[Value, int]) -> bool:
    """Whether anything but the chain itself, and the update at its end, needs what it writes."""
    first = next(at for at, node in enumerate(chain) if is_write(node))
    return any(reads[node.outputs[0]] > 1 for node in chain[first:])


def recipe_for_chain(chain: Sequence[Node], variable: Value) -> UpdateRecipe:
    """Adding twice would be wrong, so the recipe first puts back what it is about to add to."""
    before: dict[Node, Value] = {}

    def save(node: Node, array: Value) -> Value:
        match node.op:
            case SetSlice(adds=True):
                before[node] = take_slice(array, window_of(node))
            case Scatter(axis, adds=True):
                before[node] = gather(array, axis, node.inputs[2:])
        return array

    def restore(node: Node, array: Value) -> Value:
        if node not in before:
            return array
        if isinstance(node.op, Scatter):
            return scatter(array, node.op.axis, node.inputs[2:], before[node])
        return set_slice(array, window_of(node), before[node])

    _replay(chain, variable, save)
    old = new_input(*variable.type)
    result = _replay(chain, _replay(chain, old, restore), _applied_to)
    arrays = [*(x for node in chain for x in node.inputs[1:]), *before.values()]
    sizes = [*(size for node in chain for size in node.sizes), *(size for x in arrays for size in x.shape)]
    return _detached(old, list(dict.fromkeys([*scalars_in(sizes), *arrays])), result)


def _applied_to(node: Node, array: Value) -> Value:
    return apply(node.op, [array, *node.inputs[1:]], node.sizes)


def _replay(chain: Sequence[Node], array: Value, write: Callable[[Node, Value], Value]) -> Value:
    for node in chain:
        with inherit(node.origin):
            array = (write if is_write(node) else _applied_to)(node, array)
    return array


def _detached(old: Value, operands: Sequence[Value], result: Value) -> UpdateRecipe:
    """`result`, computed from inputs in place of `operands`, of which the scalars in sizes come first."""
    rebuilder, inputs = Rebuilder(), []
    for x in operands:
        inputs.append(new_input(x.dtype, tuple(n if isinstance(n, int) else dim(None).size for n in x.shape)))
        rebuilder.bind(x, assume(inputs[-1], rebuilder.sizes(x.shape)))
    return UpdateRecipe(operands, [*inputs, old], *rebuilder.run([result]))
