"""The passes, in order. Nothing loops over these lists, so compilation always ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from scanengine._dump import dump
from scanengine._graph_printer import as_text
from scanengine.passes.dead_code import eliminate_dead_code
from scanengine.passes.defer import defer_products
from scanengine.passes.formulas import expand_formulas
from scanengine.passes.hoist import hoist, segment_loops
from scanengine.passes.lanes import count_lanes
from scanengine.passes.last_rows import read_last_rows
from scanengine.passes.layouts import move_transposes
from scanengine.passes.linalg import expand_linalg
from scanengine.passes.loops import simplify_loops
from scanengine.passes.padding import pad_by_concatenation
from scanengine.passes.products import expand_products, orient_products
from scanengine.passes.ranges import compute_ranges
from scanengine.passes.rematerialise import rematerialise
from scanengine.passes.rewrite import PassTarget, RewriteError, Roots
from scanengine.passes.simplify import simplify
from scanengine.passes.sorting import expand_sorts
from scanengine.passes.sums import sum_after_loops
from scanengine.passes.totals import widen_scatters, widen_totals
from scanengine.passes.unstack import unstack
from scanengine.passes.untaken import foresee_branches
from scanengine.passes.vectorise import vectorise
from scanengine.passes.verify import is_verifying, verify

Pass = Callable[[Roots, PassTarget], Roots]

REQUIRED: Sequence[Pass] = (
    count_lanes,
    eliminate_dead_code,
    read_last_rows,
    eliminate_dead_code,
    vectorise,
    widen_totals,
    widen_scatters,
)
"""What the interface promises of memory and accuracy. Every device runs these, the reference too."""


_PLAIN: Sequence[Pass] = (
    *REQUIRED,
    compute_ranges,
    expand_linalg,
    expand_products,
    expand_sorts,
    expand_formulas,
)

PIPELINES: dict[str, Sequence[Pass]] = {
    "None": _PLAIN,
    "fast_compile": (*_PLAIN, simplify),
    "fast_run": (
        count_lanes,
        eliminate_dead_code,
        simplify,
        read_last_rows,
        eliminate_dead_code,
        vectorise,
        compute_ranges,
        simplify_loops,
        expand_linalg,
        eliminate_dead_code,
        foresee_branches,
        orient_products,
        segment_loops,
        hoist,
        sum_after_loops,
        eliminate_dead_code,
        widen_totals,
        widen_scatters,
        defer_products,
        move_transposes,
        expand_products,
        unstack,
        pad_by_concatenation,
        expand_sorts,
        expand_formulas,
        simplify,
        simplify_loops,
        eliminate_dead_code,
        rematerialise,
        eliminate_dead_code,
    ),
}
"""By ``config.optimizer``."""


def optimise(roots: Roots, passes: Sequence[Pass], target: PassTarget) -> Roots:
    dump("graph.txt", partial(as_text, roots))
    if verifies := is_verifying():
        verify(roots, "before the first pass")
    for each in passes:
        try:
            before, roots = roots, each(roots, target)
        except RewriteError as error:
            raise RuntimeError(
                f"internal error: the pass `{each.__name__}` failed on {error}. "
                "Please report it; optimizer='None' avoids the pass."
            ) from error.__cause__
        dump(f"{each.__name__}.txt", partial(as_text, roots))
        if verifies:
            verify(roots, f"after the pass `{each.__name__}`", before=before)
    return roots
