"""The rewrites of PyTensor that densities rely on: ``log(sigmoid(x))`` overflows as it is written."""

from __future__ import annotations

from typing import Any

import pytensor
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.compile.rewriting import rewrite_inner_graph
from pytensor.graph import FunctionGraph, Op, RewriteDatabaseQuery, rewrite_graph
from pytensor.scan.op import Scan

_SPECIALISATIONS = (
    "local_mul_specialize",
    "local_add_neg_to_sub",
    "local_div_exp_to_mul_exp",
    "local_mul_exp_to_exp_add",
)
"""Those that avoid an overflow, or expose a pattern for one that does. The others only serve speed."""


def stabilise(graph: FunctionGraph) -> None:
    """Rewrite `graph` in place, and the graphs inside it. This also folds constants."""
    with pytensor.config.change_flags(traceback__limit=0):
        if "lower_xtensor" in optdb:  # to ask for it sooner would keep it from being registered
            rewrite_graph(graph, include=["lower_xtensor"])
        # This drops the random streams that a Scan still advances, but no longer reads.
        rewrite_graph(graph, include=["scan_remove_unused"])
        rewrite_graph(graph, include=["canonicalize", "stabilize"])
        optdb["specialize"].query(RewriteDatabaseQuery(include=_SPECIALISATIONS)).rewrite(graph)
        rewrite_graph(graph, include=["stabilize"])
        rewrite_inner_graph(graph, _is_users_graph, _stabilise_inner)


def _is_users_graph(op: Op) -> bool:
    # The rewrites would find a SymbolicOp, such as LogSumExp, in its own body without end.
    return isinstance(op, Scan | OpFromGraph) and not isinstance(op, SymbolicOp)


def _stabilise_inner(linker: Any, op: Op, node: Any, inner: FunctionGraph, *, mode: Any) -> None:
    stabilise(inner)
