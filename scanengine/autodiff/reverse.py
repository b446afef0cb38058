"""Pulling cotangents back through one block of the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from scanengine.autodiff.cotangents import Cotangent, Update, where_live
from scanengine.autodiff.loop import loop_vjp
from scanengine.graph.node import Node, Scope, Value
from scanengine.graph.origin import inherit
from scanengine.graph.walk import block, reachable, reversed_edges
from scanengine.ops.allreduce import Allreduce
from scanengine.ops.annotations import Annotation
from scanengine.ops.control import Cond
from scanengine.ops.custom import CustomDerivative
from scanengine.ops.dataflow import Sources, influences
from scanengine.ops.elementwise import Elementwise, cast
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import Parameter
from scanengine.ops.movement import Assume, LinearOp, Reshape, assume, reshape
from scanengine.ops.predicates import Branch, Flags
from scanengine.ops.reduce import Reduce
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Slice


def connected(results: Iterable[Value], constants: Collection[Value] = ()) -> set[Value]:
    """The values whose contents `results` depend on, through integers too."""
    results = list(results)
    return reachable(results, _influences(block(results, None), constants))


def _influences(nodes: Sequence[Node], constants: Collection[Value]) -> Sources:
    return {value: sources for value, sources in influences(nodes).items() if value not in constants}


def active_values(
    nodes: Sequence[Node], results: Iterable[Value], targets: Iterable[Value], constants: Collection[Value]
) -> set[Value]:
    """The floats on a path through `nodes` from one of `targets` to one of `results`."""
    edges: Sources = {
        value: [source for source in sources if source.is_float]
        for value, sources in _influences(nodes, constants).items()
        if value.is_float
    }
    downstream = reachable(targets, reversed_edges(edges))
    return reachable(results, edges) & downstream


def pull_back(
    seeds: Sequence[tuple[Value, Value]],
    targets: Sequence[Value],
    scope: Scope | None = None,
    constants: Collection[Value] = (),
) -> list[Value | None]:
    """The cotangent of each target, given pairs of a value and its cotangent; None where it is zero.

    With a `scope`, only that loop's body is crossed. Nothing flows on from `constants`.
    """
    found = cotangents_of(seeds, targets, scope, constants)
    return [None if found[x].is_empty else found[x].value() for x in targets]


def cotangents_of(
    seeds: Sequence[tuple[Value, Value]],
    targets: Sequence[Value],
    scope: Scope | None = None,
    constants: Collection[Value] = (),
    starts: Mapping[Value, Value] | None = None,
) -> Mapping[Value, Cotangent]:
    """`pull_back`, with the terms still apart. Those of a target in `starts` add to a running total."""
    roots = [value for value, _ in seeds]
    nodes = block(roots, scope)
    sweep = _Sweep(active_values(nodes, roots, targets, constants))
    for value, start in (starts or {}).items():
        sweep[value].start = start
    for value, cotangent in seeds:
        if value.is_float:
            sweep[value].add(cotangent)
    for node in reversed(nodes):
        given = {
            x: sweep[x] for x in node.outputs if x in sweep.active and x not in constants and sweep[x].live
        }
        if given and not isinstance(node.op, Parameter):
            with inherit(node.origin.differentiated()):
                sweep.cross(node, given)
    return sweep


class _Sweep(dict[Value, Cotangent]):
    """The cotangents so far."""

    def __init__(self, active: set[Value]) -> None:
        self.active = active
        self._flags = Flags()

    def __missing__(self, value: Value) -> Cotangent:
        return self.setdefault(value, Cotangent(value, self._flags))

    def cross(self, node: Node, given: Mapping[Value, Cotangent]) -> None:
        """Add to the cotangents of the inputs of `node` what those of its results give."""
        if self.active.isdisjoint(node.op.differentiable_inputs(node)):
            return
        if isinstance(node.op, Scan):
            path = where_live(given.values(), self._flags)
            values = {x: cotangent.value(path) for x, cotangent in given.items()}
            loop_vjp(node, values, path, self.active, self, cotangents_of)
            return
        if len(node.outputs) > 1 or isinstance(node.op, CustomDerivative):
            path = where_live(given.values(), self._flags)
            parts = node.op.joint_vjp(node, {x: cotangent.value(path) for x, cotangent in given.items()})
            for x, term in zip(node.inputs, parts, strict=True):
                if term is not None and x in self.active:
                    self[x].add(term, path)
            return
        [(result, cotangent)] = given.items()
        if cotangent.is_sparse and _keeps_elements(node):
            [x, *_] = node.inputs
            for update, path in cotangent.terms:
                assert not isinstance(update, Value)
                self[x].add(_reshaped(update, result), path, ())
            self[x].live += cotangent.live
            return
        is_linear = _reads_only_shapes(node)
        path = cotangent.path if is_linear else where_live([cotangent], self._flags)
        value = cotangent.value(path)
        if isinstance(node.op, Cond):
            for x, taken in zip(node.inputs[1:], (True, False), strict=True):
                branch = Branch(node.inputs[0], taken)
                if x in self.active and branch.other not in path:
                    self[x].add(value, path if branch in path else (*path, branch))
            return
        for x, part in zip(node.inputs, _parts(value, result), strict=False):
            if part is not None and x in self.active:
                self[x].add(part, path, dict.fromkeys(cotangent.live) if is_linear else None)


def _parts(cotangent: Value, result: Value) -> Sequence[Value | Update | None]:
    """See Note [Sparse terms] in ``cotangents.py``."""
    if not isinstance(op := result.op, Gather | Slice):
        return op.vjp(cotangent, result)

    def update(total: Value) -> Value:
        with inherit(result.node.origin.differentiated()):
            return op.add_vjp(total, cast(cotangent, total.dtype), result)

    return [update]


def _reshaped(update: Update, result: Value) -> Update:
    """An update of `result`, as one of the array that it is a view of."""
    if isinstance(result.op, Annotation):
        return update
    respell = assume if isinstance(result.op, Assume) else reshape
    return lambda total: respell(update(respell(total, result.shape)), total.shape)


def _keeps_elements(node: Node) -> bool:
    """Whether the result is the first input's elements, in their order."""
    return isinstance(node.op, Reshape) or (isinstance(node.op, Annotation) and node.op.is_note)


def _reads_only_shapes(node: Node) -> bool:
    """Whether the gradient rule of `node` turns zeros into zeros, whatever the forward pass holds."""
    match node.op:
        case Elementwise(function):
            return function in ("add", "subtract", "negative", "cast")
        case Reduce(kind):
            return kind == "sum"
        case LinearOp():  # whose indices may be known only where the forward pass ran
            return not isinstance(node.op, Gather | Scatter | Allreduce)
    return _keeps_elements(node)
