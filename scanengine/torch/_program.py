"""A function of the engine as the operators see it: of flat tensors, and known by a name.

Note [Tokens]
    An operator's results must have shapes that PyTorch's compiler can foresee, and what a forward pass
    keeps for its gradient does not. So that stays on a tape, and autograd saves a one-byte token which keeps
    the tape alive. Checkpointing frees the tape with the token. If only a copy of the token comes back, as
    from offloading, the forward pass runs again.

Note [Tickets]
    A function that draws from a `RandomStream` takes a number from PyTorch's generator at each call, and
    the state of its streams is filed under that. A checkpoint restores the generator before it recomputes,
    so the call finds its ticket, and draws what it drew before.
"""

from __future__ import annotations

import uuid
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scanengine._frontend import Differentiable, Function, Request, Tape
from scanengine.torch._tensors import TORCH_DTYPES, as_array, as_tensor, on_current_stream, torch_device

_MAX_TICKETS = 1 << 14


class _Kept(np.ndarray[Any, Any]):
    """The memory of a token."""

    tape: Tape | None
    arrays: list[Any]
    """The arguments, then the shared variables."""


_programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
_tokens: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


def program_named(name: str) -> Program:
    return _programs[name]


class Program:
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
        """The results that had cotangents last time, which is the best guess for the next."""
        self._pullbacks: dict[Request, Program] = {}
        self._tickets: OrderedDict[int, list[Any]] = OrderedDict()
        _programs[self.name] = self

    def request(self, wanted: Sequence[int], seeded: Sequence[int] | None = None) -> Request:
        """The part of a gradient that needs computing. By default every result is `seeded`."""
        request = Request(tuple(wanted), self._floats if seeded is None else tuple(seeded))
        return request if self._is_dense else self.engine.connected(request)

    def forward(
        self, arguments: Sequence[Tensor], ticket: Tensor | None, wanted: Sequence[int]
    ) -> list[Tensor]:
        """The results, and last a token."""
        kept, request = _Kept(1, np.uint8, bytearray(1)), self.request(wanted, self._seeded)
        results: list[Tensor] = []

        def run(shared: list[Any]) -> list[Any]:
            kept.arrays = [*map(as_array, arguments), *shared]
            found, kept.tape = self.engine.forward(kept.arrays, request if all(request) else None)
            results.extend([as_tensor(y, stream) for y in found[: len(self.dtypes)]])
            return found[len(self.dtypes) :]

        with on_current_stream(self.device) as stream:
            if ticket is None or (_is_recomputing() and int(ticket) in self._tickets):
                run(self._shared(ticket))
            else:
                self.engine.updating(run)
                self._file(int(ticket), kept.arrays[len(arguments) :])
        token = torch.from_numpy(kept)
        _tokens[token.data_ptr()] = kept
        return [*results, token]

    def backward(
        self,
        arguments: Sequence[Tensor],
        ticket: Tensor | None,
        token: Tensor,
        request: Request,
        cotangents: Sequence[Tensor],
    ) -> list[Tensor]:
        self._seeded, kept = request.seeded, _tokens.get(token.data_ptr())
        with on_current_stream(self.device) as stream:
            if kept is None:
                arrays, tape = [*map(as_array, arguments), *self._shared(ticket)], None
            else:
                arrays, tape = kept.arrays, kept.tape
            found = self.engine.backward(arrays, request, list(map(as_array, cotangents)), tape)
            return [as_tensor(gradient, stream) for gradient in found]

    def pullback(self, request: Request) -> Program:
        """The backward pass as a program of its own: of the arguments, `shared_tensors` and cotangents."""
        if request not in self._pullbacks:
            engine = self.engine.pullback(request)
            self._pullbacks[request] = Program(engine, self.device, is_dense=self._is_dense)
        return self._pullbacks[request]

    def shared_tensors(self, ticket: Tensor | None, token: Tensor) -> list[Tensor]:
        """The shared variables as a forward pass saw them."""
        kept, arrays = _tokens.get(token.data_ptr()), self._shared(ticket)
        arrays = arrays if kept is None else kept.arrays[len(kept.arrays) - len(arrays) :]
        on_host = (x.copy() if isinstance(x, np.ndarray) else x.get() for x in arrays)
        return [as_tensor(x).to(torch_device(self.device)) for x in on_host]

    def _shared(self, ticket: Tensor | None) -> list[Any]:
        arrays = self.engine.shared_arrays()
        if ticket is not None:
            for at, array in zip(self.engine.updated, self._tickets[int(ticket)], strict=True):
                arrays[at] = array
        return arrays

    def _file(self, ticket: int, shared: list[Any]) -> None:
        self._tickets.pop(ticket, None)
        self._tickets[ticket] = [shared[at] for at in self.engine.updated]
        if len(self._tickets) > _MAX_TICKETS:
            self._tickets.popitem(last=False)


def _is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward one."""
    return bool(torch._C._current_graph_task_id() != -1)
