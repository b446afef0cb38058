"""Finding the regions of a log-density that scanengine computes, and putting an op in the place of each.

A region holds some Scans, the nodes that depend on them, and the nodes that any of those need, as far as
they can be translated. So there is usually one, which ends in a scalar. An op that has no translation cuts it
short. It also takes the terms that have no Scan, such as priors, since Numba compiles them far more slowly.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import graph_inputs, toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.math import variadic_add

from scanengine.pymc._ops import Region, call_region
from scanengine.pymc._origins import KeepOrigins, Trace, mark_origins
from scanengine.pymc._stabilise import stabilise
from scanengine.pymc._table import TABLE
from scanengine.pymc._translate import inner_nodes

_MAX_ROWS = 16
"""A matrix that is larger, or of an undeclared size, is left to LAPACK unless it depends on a loop."""


class Partitioned(NamedTuple):
    outputs: list[Variable]
    obstacles: list[str]
    """The ops that have no translation, in the terms that hold a Scan."""


@dataclass(frozen=True)
class _Request:
    """The key of a cache, since PyMC asks several times for equal graphs over the same variables."""

    structure: FrozenFunctionGraph
    roots: tuple[Variable, ...]
    summed: bool
    check_bounds: bool
    terms: Sequence[Variable] = field(compare=False)
    traces: Sequence[Trace] = field(compare=False)


def with_regions(
    terms: Sequence[Variable], traces: Sequence[Trace], *, summed: bool, check_bounds: bool
) -> Partitioned:
    """`terms`, or if `summed` their one total, computed by regions. `traces` say where they were written."""
    if not any(map(has_scan, terms)):
        return Partitioned([_total(terms)] if summed else list(terms), [])
    roots = tuple(x for x in graph_inputs(terms) if not isinstance(x, Constant))
    structure = FrozenFunctionGraph.from_io(roots, terms)
    outputs, obstacles = _partition(_Request(structure, roots, summed, check_bounds, terms, traces))
    return Partitioned(_graph_of(outputs).outputs, obstacles)  # a copy, since PyMC rewrites in place


def has_scan(term: Variable) -> bool:
    return any(isinstance(node.op, Scan) for node in inner_nodes([term]))


def _total(terms: Sequence[Variable]) -> Variable:
    return variadic_add(*(pt.as_tensor(x, allow_xtensor_conversion=True).sum() for x in terms))


def _graph_of(outputs: Sequence[Variable]) -> FunctionGraph:
    return FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)


@functools.lru_cache(maxsize=16)
def _partition(request: _Request) -> Partitioned:
    terms = _graph_of(request.terms).outputs
    mark_origins(terms, request.traces)
    terms = [_total([term]) for term in terms] if request.summed else terms
    graph = FunctionGraph(outputs=terms, clone=False, features=[KeepOrigins()])
    stabilise(graph)
    looped = toposort([term for term in graph.outputs if has_scan(term)])
    names = {name for node in looped if not _is_relabelling(node) for name in TABLE.obstacles(node)}
    if request.summed:
        graph = _graph_of([variadic_add(*graph.outputs)])
    while _compile_first_region(graph, request.check_bounds):
        pass
    return Partitioned(graph.outputs, sorted(names))


def _is_relabelling(node: Apply) -> bool:
    """Whether `node` only adds or drops the labels of ``pymc.dims``, or reads a size, at no cost."""
    return len(node.inputs) == 1 and any(hasattr(x.type, "dims") for x in (*node.inputs, *node.outputs))


def _compile_first_region(graph: FunctionGraph, check_bounds: bool) -> bool:
    """Replace the Scans that wait for no other region, if there are any."""
    nodes = graph.toposort()
    translatable = {node for node in nodes if not TABLE.obstacles(node)}
    core, waiting = _core_and_waiting(nodes, translatable)
    if not core:
        return False
    ahead = {node for node in translatable - waiting if not _suits_lapack(node)}
    made = (x for node in nodes if node in core for x in node.outputs)
    ends = [x for x in made if any(reader not in core for reader, _ in graph.clients[x])]
    # The terms without a loop, but not one that something else reads, which might lead back into the region.
    others = [x for x in graph.outputs if x.owner in ahead - core and len(graph.clients[x]) == 1]
    outputs = [*ends, *others]
    inputs = _frontier(outputs, core | ahead)
    results = call_region(Region.between(inputs, outputs, check_bounds), inputs, like=outputs)
    graph.replace_all(list(zip(outputs, results, strict=True)), reason="scanengine")
    return True


def _core_and_waiting(nodes: Sequence[Apply], translatable: Set[Apply]) -> tuple[set[Apply], set[Apply]]:
    """The first loops and what depends on them, up to ops with no translation; and all from those on."""
    core: set[Apply] = set()
    waiting: set[Apply] = set()
    for node in nodes:
        follows = any(x.owner in core for x in node.inputs)
        if any(x.owner in waiting for x in node.inputs) or (follows and node not in translatable):
            waiting.add(node)
        elif node in translatable and (follows or _is_loop(node)):
            core.add(node)
    return core, waiting


def _is_loop(node: Apply) -> bool:
    return any(isinstance(each.op, Scan) for each in inner_nodes(node.outputs, node.inputs))


def _suits_lapack(node: Apply) -> bool:
    rows = node.inputs[0].type.shape[-1] if TABLE.is_lapack(node) else 0
    return rows is None or rows > _MAX_ROWS


def _frontier(outputs: Sequence[Variable], inside: Set[Apply]) -> list[Variable]:
    """The nearest ancestors of `outputs` that are neither made `inside` nor constant."""
    reached = walk(outputs, lambda x: x.owner.inputs if x.owner in inside else ())
    return [x for x in reached if not (x.owner in inside or isinstance(x, Constant))]
