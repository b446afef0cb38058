"""The arithmetic of a store that combines many points: a reduction, or a cumulative sum."""

from __future__ import annotations

import numpy as np

from scanengine.graph.dtypes import BOOL, FLOAT32, compute_dtype
from scanengine.graph.node import DType
from scanengine.graph.sizes import Size, at_most
from scanengine.loopir import ir
from scanengine.loopir.builder import call, cast
from scanengine.lowering.kernel import ReduceStore, Store
from scanengine.lowering.views import Literal
from scanengine.ops.reduce import COMBINERS, identity_of

FLOAT32_TERMS = 1024
"""The most terms that are summed in float32. Longer sums are added up from such blocks in float64."""


def kind_of(store: Store) -> str:
    kind = store.kind if isinstance(store, ReduceStore) else "sum"
    return "max" if kind == "sum" and store.access.source.dtype == BOOL else kind


def total_dtype(store: Store) -> DType:
    """C has no vector of booleans."""
    dtype = store.access.source.dtype
    return np.dtype("int32") if dtype == BOOL else compute_dtype(dtype)


def sum_dtype(store: Store, terms: Size) -> DType:
    """What so many terms are added up in, one after another."""
    is_long = kind_of(store) == "sum" and not at_most(terms, FLOAT32_TERMS)
    return np.dtype("float64") if is_long and total_dtype(store) == FLOAT32 else total_dtype(store)


def identity(store: Store, dtype: DType) -> Literal:
    return Literal(dtype, identity_of(kind_of(store), store.access.source.dtype).astype(dtype).tobytes())


def combined(store: Store, total: ir.Expr, term: ir.Expr) -> ir.Expr:
    return call(COMBINERS[kind_of(store)], total, cast(term, total.dtype))
