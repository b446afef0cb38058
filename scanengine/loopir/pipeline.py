"""The loop passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scanengine._dump import dump
from scanengine.loopir.chains import shorten_chains
from scanengine.loopir.ir import Function
from scanengine.loopir.outline import outline
from scanengine.loopir.partition import Target
from scanengine.loopir.printer import as_text
from scanengine.loopir.promote import promote
from scanengine.loopir.registers import keep_in_registers
from scanengine.loopir.unroll import unroll
from scanengine.loopir.vector_forms import use_vector_forms
from scanengine.loopir.verify import verify
from scanengine.passes.verify import is_verifying

PASSES: Sequence[Callable[[Function, Target], Function]] = (
    unroll,
    keep_in_registers,
    shorten_chains,
    use_vector_forms,
    promote,
    outline,
)


def optimise(function: Function, target: Target) -> Function:
    for each in PASSES:
        function = each(function, target)
        if is_verifying():
            verify(function, f"after the pass `{each.__name__}`")
    dump("loops.txt", lambda: as_text(function))
    return function
