"""A recorded call that is left to PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scanengine.torch._ir import Application, AtenCall, AtenValue, Hole
from scanengine.torch._modes import autocasting
from scanengine.torch._record.recorder import tensors_in


class EagerCall:
    def __init__(self, call: AtenCall) -> None:
        self._call, op = call, call.op
        self._shapes = [y.shape for y in call.results]
        self._count = 0
        """For the usual call, whose operands are its first arguments, how many those are."""
        if not (call.application or op.written or call.is_detached):
            count = len(call.operands)
            self._count = count if call.form[:count] == (Hole.OPERAND,) * count else 0
            self._rest, self._keywords = op.split(call.arguments())
            del self._rest[:count]

    def run(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        call = self._call
        if self._count:
            returned = call.op.run(*operands, *self._rest, **self._keywords)
            results = [returned] if isinstance(returned, Tensor) else list(tensors_in(returned))
        else:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not call.is_detached):
                results = (
                    _applied(call.application, operands) if call.application else _called(call, operands)
                )
        if [y.shape for y in results] != self._shapes:
            raise RuntimeError(
                f"the operation at {call.site.origin.where()} gave another shape when it was recorded; "
                "one that depends on a tensor's values must be called outside the compiled function"
            )
        return results


def _applied(application: Application, operands: Sequence[Tensor]) -> list[Tensor]:
    given = (x.clone() if application.is_in_place else x for x in operands)
    arguments = [next(given) if isinstance(x, AtenValue) else x for x in application.arguments]
    with autocasting(application.casts):
        return list(tensors_in(application.function.apply(*arguments)))


def _called(call: AtenCall, operands: Sequence[Tensor]) -> list[Tensor]:
    arguments: list[Any] = call.arguments(operands)
    for at in call.op.written:
        x = arguments[at]
        arguments[at] = [each.clone() for each in x] if isinstance(x, list) else x if x is None else x.clone()
    written = list(tensors_in([arguments[at] for at in call.op.written]))
    returned = tensors_in(call.op.call(arguments))
    return [*written, *(y for y in returned if not any(y is x for x in written))]
