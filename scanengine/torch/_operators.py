"""The two PyTorch operators through which every compiled function runs: its forward and backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scanengine._frontend import Request, result_shapes
from scanengine.torch._program import program_named
from scanengine.torch._tensors import torch_device

_library = torch.library.Library("scanengine", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_library.define(
    "forward(str program, Tensor[] arguments, Tensor? ticket, int[] wanted) -> Tensor[]", tags=_TAGS
)
_library.define(
    "backward(str program, Tensor[] arguments, Tensor? ticket, Tensor token, int[] wanted, int[] seeded, "
    "Tensor[] cotangents) -> Tensor[]",
    tags=_TAGS,
)
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
FORWARD, BACKWARD = torch.ops.scanengine.forward.default, torch.ops.scanengine.backward.default


def run(name: str, arguments: Sequence[Tensor], *, draws: bool = False) -> list[Tensor]:
    """The results of a program, recorded by autograd. See Note [Tickets] in ``_program.py``."""
    ticket = torch.randint(2**62, (), device="cpu") if draws else None
    is_direct = not torch.compiler.is_compiling() and _is_unobserved(arguments)
    results: list[Tensor] = (_with_autograd if is_direct else FORWARD)(name, list(arguments), ticket, [])
    return results[:-1]


def _is_unobserved(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass the call on, which takes as long as a short loop."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    is_traced = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    return not (has_modes or is_traced) and _PLAIN.issuperset(map(type, tensors))


def _below_autograd(
    name: str, arguments: list[Tensor], ticket: Tensor | None, wanted: list[int]
) -> list[Tensor]:
    if _is_unobserved(arguments):
        return _forward(name, arguments, ticket, wanted)
    with torch._C._AutoDispatchBelowAutograd():
        return list(FORWARD(name, arguments, ticket, wanted))


def _forward(name: str, arguments: list[Tensor], ticket: Tensor | None, wanted: list[int]) -> list[Tensor]:
    return program_named(name).forward(arguments, ticket, wanted)


def _backward(
    name: str,
    arguments: list[Tensor],
    ticket: Tensor | None,
    token: Tensor,
    wanted: list[int],
    seeded: list[int],
    cotangents: list[Tensor],
) -> list[Tensor]:
    request = Request(tuple(wanted), tuple(seeded))
    return program_named(name).backward(arguments, ticket, token, request, cotangents)


def _fake_forward(
    name: str, arguments: list[Tensor], ticket: Tensor | None, wanted: list[int]
) -> list[Tensor]:
    program = program_named(name)
    given = [x.shape for x in (*arguments, *program.engine.shared_arrays())]
    shapes = result_shapes(program.engine.function, given, lambda: torch.library.get_ctx().new_dynamic_size())
    device = torch_device(program.device)
    results = [torch.empty(s, dtype=d, device=device) for s, d in zip(shapes, program.dtypes, strict=False)]
    return [*results, torch.empty(1, dtype=torch.uint8, device="cpu")]


def _fake_backward(
    name: str, arguments: list[Tensor], ticket: Tensor | None, token: Tensor, wanted: list[int], *_: Any
) -> list[Tensor]:
    return [arguments[at].new_empty(arguments[at].shape) for at in wanted]


def _with_autograd(name: str, arguments: list[Tensor], ticket: Tensor | None, _: list[int]) -> list[Tensor]:
    wanted = [at for at, x in enumerate(arguments) if x.requires_grad] if torch.is_grad_enabled() else []
    if wanted and (joined := program_named(name).request(wanted).wanted) != tuple(wanted):
        # Autograd would walk the history of an argument that is only detached, and find it freed.
        arguments, wanted = (
            [x if at in joined else x.detach() for at, x in enumerate(arguments)],
            list(joined),
        )
    if wanted or torch.autograd.forward_ad._current_level >= 0:  # a Function refuses a tangent
        return list(Scanengine.apply(name, ticket, wanted, *arguments))
    return _below_autograd(name, arguments, ticket, wanted)


class Scanengine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, name: str, ticket: Tensor | None, wanted: list[int], *arguments: Tensor
    ) -> tuple[Tensor, ...]:
        results = _below_autograd(name, list(arguments), ticket, wanted)
        context.program, context.wanted = program_named(name), wanted
        context.save_for_backward(ticket, results[-1], *arguments)
        seeded = context.program.request(wanted).seeded
        context.mark_non_differentiable(*(y for at, y in enumerate(results) if at not in seeded))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        program = context.program
        request = program.request(context.wanted, [at for at, g in enumerate(given) if g is not None])
        if not all(request):
            return (None,) * len(context.needs_input_grad)
        (ticket, token, *arguments), cotangents = context.saved_tensors, [given[at] for at in request.seeded]
        if torch.is_grad_enabled():
            inputs = [*arguments, *program.shared_tensors(ticket, token), *cotangents]
            found = run(program.pullback(request).name, inputs)
        elif _is_unobserved([token, *cotangents]):
            found = program.backward(arguments, ticket, token, request, cotangents)
        else:
            found = BACKWARD(program.name, arguments, ticket, token, *map(list, request), cotangents)
        gradients = dict(zip(request.wanted, found, strict=True))
        return None, None, None, *map(gradients.get, range(len(arguments)))


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("forward", _with_autograd, "Autograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
_library.impl("backward", torch.library.fallthrough_kernel, "Autograd")
_library._register_fake("forward", _fake_forward)
_library._register_fake("backward", _fake_backward)
