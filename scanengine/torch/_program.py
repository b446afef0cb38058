"""A function of the engine as the operators see it: of flat tensors, and known by a name.

Note [Tickets]
    A function that draws from a `RandomStream` takes a number from PyTorch's generator at each call, and
    the state of its streams is stored under that. A checkpoint restores the generator before it recomputes,
    so the call finds its ticket, and draws what it drew before.
"""

from __future__ import annotations

import uuid
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scanengine._frontend import Differentiable, Function, Request, Tape
from scanengine.torch._tensors import TORCH_DTYPES, as_array, as_tensor, on_current_stream, torch_device

Positions = tuple[int, ...]
_MAX_TICKETS = 1 << 14


class Saved(NamedTuple):
    """What a forward pass leaves for its gradient."""

    arrays: list[Any]
    """The arguments, then the shared variables."""
    tape: Tape | None


_programs: weakref.WeakValueDictionary[str, OperatorProgram] = weakref.WeakValueDictionary()


def program_named(name: str) -> OperatorProgram:
    return _programs[name]


class OperatorProgram:
    """With `is_dense`, every float result has a gradient for every argument, if only of zeros."""

    def __init__(self, function: Function | Differentiable, device: str, *, is_dense: bool) -> None:
        # PyTorch's compiler caches graphs on disk, where a name must never mean another function.
        self.name = uuid.uuid4().hex
        self.device = device
        self.engine = function if isinstance(function, Differentiable) else Differentiable(function)
        self.dtypes = [TORCH_DTYPES[y.dtype] for y in self.engine.results]
        self._is_dense = is_dense
        self._floats = tuple(at for at, dtype in enumerate(self.dtypes) if dtype.is_floating_point)
        self._seeded = self._floats
        """The results that had cotangents in the last backward pass. The next is expected to be alike."""
        self._requests: dict[tuple[Positions, Positions | None], Request] = {}
        self._pullbacks: dict[Request, OperatorProgram] = {}
        self._tickets: OrderedDict[int, list[Any]] = OrderedDict()
        _programs[self.name] = self

    def request(self, wanted: Positions, seeded: Positions | None = None) -> Request:
        """The part of a gradient that needs computing. By default every result is `seeded`."""
        if (request := self._requests.get((wanted, seeded))) is None:
            request = Request(wanted, self._floats if seeded is None else seeded)
            request = request if self._is_dense else self.engine.connected(request)
            self._requests[wanted, seeded] = request
        return request

    def forward(
        self, arguments: Sequence[Tensor], ticket: Tensor | None, wanted: Positions
    ) -> tuple[list[Tensor], Saved]:
        request = self.request(wanted, self._seeded)
        with on_current_stream(self.device) as stream:
            arrays = list(map(as_array, arguments))
            if ticket is None or (_is_recomputing() and int(ticket) in self._tickets):
                arrays += self._shared(ticket)
                found, tape = self.engine.forward(arrays, request)
            else:
                found, tape, shared = self.engine.forward_and_update(arrays, request)
                self._remember(int(ticket), shared)
                arrays += shared
            return [as_tensor(y, stream) for y in found[: len(self.dtypes)]], Saved(arrays, tape)

    def backward(
        self,
        arguments: Sequence[Tensor],
        ticket: Tensor | None,
        saved: Saved | None,
        request: Request,
        cotangents: Sequence[Tensor],
    ) -> list[Tensor]:
        """Without what the forward pass `saved`, it runs again."""
        self._seeded = request.seeded
        with on_current_stream(self.device) as stream:
            arrays, tape = saved or ([*map(as_array, arguments), *self._shared(ticket)], None)
            found = self.engine.backward(arrays, request, list(map(as_array, cotangents)), tape)
            return [as_tensor(gradient, stream) for gradient in found]

    def reread(self, saved: Saved, arguments: Sequence[Tensor]) -> Saved:
        """With the arguments as autograd gave them back: a hook may have copied one that was then written."""
        with on_current_stream(self.device):
            return Saved([*map(as_array, arguments), *saved.arrays[len(arguments) :]], saved.tape)

    def pullback(self, request: Request) -> OperatorProgram:
        """The backward pass as a program of its own: of the arguments, `shared_tensors` and cotangents."""
        if request not in self._pullbacks:
            engine = self.engine.pullback(request)
            self._pullbacks[request] = OperatorProgram(engine, self.device, is_dense=self._is_dense)
        return self._pullbacks[request]

    def shared_tensors(self, ticket: Tensor | None, saved: Saved | None) -> list[Tensor]:
        """The shared variables as a forward pass saw them."""
        arrays = self._shared(ticket)
        arrays = arrays if saved is None else saved.arrays[len(saved.arrays) - len(arrays) :]
        on_host = (x.copy() if isinstance(x, np.ndarray) else x.get() for x in arrays)
        return [as_tensor(x).to(torch_device(self.device)) for x in on_host]

    def _shared(self, ticket: Tensor | None) -> list[Any]:
        arrays = self.engine.shared_arrays()
        if ticket is not None:
            for at, array in zip(self.engine.updated, self._tickets[int(ticket)], strict=True):
                arrays[at] = array
        return arrays

    def _remember(self, ticket: int, shared: list[Any]) -> None:
        self._tickets.pop(ticket, None)
        self._tickets[ticket] = [shared[at] for at in self.engine.updated]
        if len(self._tickets) > _MAX_TICKETS:
            self._tickets.popitem(last=False)


def _is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward one."""
    return bool(torch._C._current_graph_task_id() != -1)
