"""The table from ATen's operators to the engine's functions. Each has PyTorch's gradient, also at a kink."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import scanengine as se
import scanengine.tensor as T
from scanengine.torch._ir import AtenCall, AtenValue, Operator
from scanengine.torch._rules import layers, movement, pointwise, products, random, reductions
from scanengine.torch._rules.movement import window
from scanengine.torch._rules.rule import AtenRule, Promotion
from scanengine.torch._tensors import ENGINE_DTYPES, HALF_DTYPES

__all__ = ["RULES", "apply_rule", "rule_for", "window"]

RULES: dict[str, AtenRule] = {
    name: rule for family in (pointwise, reductions, movement, products, layers, random)
    for name, rule in family.RULES.items()
}  # fmt: skip
"""By the operator's name, or by that and its overload's."""
_IRRELEVANT = frozenset(
    ["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"]
)
"""Keywords that no rule needs, since the recorded type of the result reflects them."""


def _row_of(op: Operator) -> AtenRule | None:
    return RULES.get(f"{op.name}.{op.overload}") or RULES.get(op.name)


def rule_for(call: AtenCall) -> AtenRule | None:
    rule = _row_of(call.op)
    if rule is None or any(isinstance(x, complex) for x in call.form):
        return None
    args, kwargs = _split(call, call.arguments())
    return rule if rule.takes(args, kwargs) else None


def apply_rule(call: AtenCall, arguments: Sequence[Any], stream: se.RandomStream) -> list[T.TensorVariable]:
    """The results of `call`, given variables for its operands."""
    rule = _row_of(call.op)
    assert rule is not None
    dtypes = [ENGINE_DTYPES[y.dtype] for y in call.results]
    args, kwargs = _split(call, arguments)
    if rule.promotion is not Promotion.NONE:
        dtype = call.results[0].dtype if rule.promotion is Promotion.RESULT else _common_dtype(call)
        dtype = ENGINE_DTYPES[torch.float32 if dtype in HALF_DTYPES else dtype]
        pairs = zip(_split(call, call.form)[0], args, strict=True)
        args = [_promoted(x, dtype) if not isinstance(form, tuple) else x for form, x in pairs]
        kwargs = {name: _promoted(x, dtype) for name, x in kwargs.items()}
    extras = {name: x for name, x in (("dtype", dtypes[0]), ("stream", stream)) if name in rule.parameters}
    found = rule.lower(*args, **kwargs, **extras)
    results = found if isinstance(found, tuple) else (found,)
    return [T.cast(y, dtype) for y, dtype in zip(results, dtypes, strict=True)]


def _split(call: AtenCall, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments for a rule, without `out` and the irrelevant keywords."""
    pairs = list(zip(call.op.parameters, arguments, strict=True))
    keywords = {p.name: x for p, x in pairs if p.is_keyword and not (p.is_written or p.name in _IRRELEVANT)}
    return [x for p, x in pairs if not (p.is_keyword or p.name == "generator")], keywords


def _promoted(x: Any, dtype: Any) -> Any:
    return T.cast(x, dtype) if isinstance(x, T.TensorVariable) else x


def _common_dtype(call: AtenCall) -> torch.dtype:
    """The dtype in which PyTorch compares the first two arguments."""

    def example(x: Any) -> Any:
        return torch.empty((1,) * bool(x.shape), dtype=x.dtype) if isinstance(x, AtenValue) else x

    first, second = call.arguments(numbers=call.kinds)[:2]
    return torch.result_type(example(first), example(second))
