"""Which calls the engine can run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scanengine.torch._errors import CompileError, refusal
from scanengine.torch._ir import (
    COTANGENTS,
    FUNCTION,
    OVERWRITE,
    AtenCall,
    AtenValue,
    Statement,
    live_statements,
)
from scanengine.torch._rules import rule_for
from scanengine.torch._tensors import ENGINE_DTYPES


def first_refusal(body: Iterable[Statement]) -> CompileError | None:
    """Why a step cannot be compiled. Its inner loops have been checked as they were made."""
    calls = [each for each in body if isinstance(each, AtenCall)]
    for call in calls:
        if call.application and call.application.refusal:
            return call.application.refusal
    for call in calls:
        if found := why_unsupported(call):
            return refusal(f"{found[0]} in a loop", call.site.origin, found[1])
    return None


def why_unsupported(call: AtenCall) -> tuple[str, str] | None:
    """What is in the way, and the way out."""
    for x in (*call.operands, *call.results):
        if x.dtype.is_complex:
            return "these complex numbers", "keep the real and the imaginary parts in tensors of their own"
        if x.is_sparse:
            return "a sparse tensor", "call `to_dense()` before the loop"
        if x.dtype not in ENGINE_DTYPES:
            return f"a tensor of {x.dtype}", "convert it to another dtype before the loop"
        if x.device.type not in ("cpu", "cuda"):
            return f"a tensor on {x.device}", "scanengine runs on cpu or cuda"
    if call.op in (COTANGENTS, FUNCTION, OVERWRITE) or rule_for(call):
        return None
    return (
        f"the operation `{call.op.run if call.op.overload else call.op.name}`",
        "do it for all steps at once, before or after the loop, or write it in simpler operations",
    )


def hoist_unsupported(
    calls: Sequence[AtenCall], varying: Iterable[AtenValue]
) -> tuple[list[AtenCall], list[AtenCall]]:
    """Split a step's calls into invariant ones for PyTorch to make before the loop, and the rest.

    Only what the engine lacks moves, with what it needs.
    """
    changing, invariant = set(varying), []
    for call in calls:
        is_fixed = all(isinstance(x, int | float) for x in call.numbers) and changing.isdisjoint(
            call.operands
        )
        if is_fixed and not (call.op.is_random or call.is_nested or call.application):
            invariant.append(call)
        else:
            changing.update(call.results)
    before = live_statements(
        invariant, [x for call in invariant if why_unsupported(call) for x in call.results]
    )
    moved = set(before)
    return before, [call for call in calls if call not in moved]
