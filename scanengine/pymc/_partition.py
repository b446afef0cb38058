"""Finding the regions of a log-density that scanengine computes, and putting an op in the place of each.

A region is a set of Scans with all that follows from them, and all that leads to them, as far as it can be
translated. So there is usually one, which ends in a scalar. An op that has no translation cuts it short.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import graph_inputs, walk
from pytensor.scan.op import Scan
from pytensor.tensor.math import variadic_add

from scanengine.pymc._ops import CompiledOp, Region, call_region
from scanengine.pymc._origins import KeepOrigins, Trace, mark_origins
from scanengine.pymc._stabilise import stabilise
from scanengine.pymc._table import TABLE
from scanengine.pymc._translate import inner_nodes

_MAX_FACTORISED = 16
"""Ahead of the loops, a larger matrix is left to LAPACK."""


class Partitioned(NamedTuple):
    outputs: list[Variable]
    obstacles: list[str]
    """The ops that have no translation."""


@dataclass(frozen=True)
class _Request:
    """Equal to another that has the same graph over the same variables, since PyMC asks several times."""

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
    if not terms:
        return Partitioned([], [])
    roots = tuple(x for x in graph_inputs(terms) if not isinstance(x, Constant))
    structure = FrozenFunctionGraph.from_io(roots, terms)
    outputs, obstacles = _partition(_Request(structure, roots, summed, check_bounds, terms, traces))
    return Partitioned(_graph_of(outputs).outputs, obstacles)  # a copy, since PyMC rewrites in place


def total_of(terms: Sequence[Variable]) -> Variable:
    return variadic_add(*(pt.as_tensor(x, allow_xtensor_conversion=True).sum() for x in terms))


def _graph_of(outputs: Sequence[Variable]) -> FunctionGraph:
    return FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)


@functools.lru_cache(maxsize=16)
def _partition(request: _Request) -> Partitioned:
    terms = _graph_of(request.terms).outputs
    mark_origins(terms, request.traces)
    if request.summed:
        terms = [total_of(terms)]
    graph = FunctionGraph(outputs=terms, clone=False, features=[KeepOrigins()])
    stabilise(graph)
    obstacles = {node: TABLE.obstacles(node) for node in graph.toposort()}
    while _compile_first_region(graph, obstacles, request.check_bounds):
        pass
    names = {name for node, found in obstacles.items() for name in found if not _reads_labelled(node)}
    return Partitioned(graph.outputs, sorted(names))


def _reads_labelled(node: Apply) -> bool:
    """Whether `node` only takes the values or a size from a variable of ``pymc.dims``, at no cost."""
    return len(node.inputs) == 1 and hasattr(node.inputs[0].type, "dims")


def _compile_first_region(
    graph: FunctionGraph, obstacles: dict[Apply, list[str]], check_bounds: bool
) -> bool:
    """Replace the Scans that wait for no other region, if there are any."""

    def is_translated(node: Apply) -> bool:
        return not (isinstance(node.op, CompiledOp) or obstacles.get(node))

    core: dict[Apply, None] = {}
    waiting: set[Apply] = set()
    for node in graph.toposort():
        follows = any(x.owner in core for x in node.inputs)
        if any(x.owner in waiting for x in node.inputs) or (follows and not is_translated(node)):
            waiting.add(node)
        elif is_translated(node) and (follows or _is_loop(node)):
            core[node] = None
    outputs = [x for node in core for x in node.outputs if any(y not in core for y, _ in graph.clients[x])]
    if not outputs:
        return False

    def is_inside(x: Variable) -> bool:
        node = x.owner
        return node in core or (node is not None and is_translated(node) and not _suits_lapack(node))

    inputs = _frontier(outputs, is_inside)
    results = call_region(Region.between(inputs, outputs, check_bounds), inputs, like=outputs)
    graph.replace_all(list(zip(outputs, results, strict=True)), reason="scanengine")
    return True


def _is_loop(node: Apply) -> bool:
    return any(isinstance(each.op, Scan) for each in inner_nodes(node.outputs, node.inputs))


def _suits_lapack(node: Apply) -> bool:
    rows = node.inputs[0].type.shape[-1] if TABLE.factorises(node) else 0
    return rows is None or rows > _MAX_FACTORISED


def _frontier(outputs: Sequence[Variable], is_inside: Callable[[Variable], bool]) -> list[Variable]:
    """The nearest ancestors of `outputs` that are neither inside nor constant."""
    reached = walk(outputs, lambda x: x.owner.inputs if is_inside(x) else ())
    return [x for x in reached if not (is_inside(x) or isinstance(x, Constant))]
