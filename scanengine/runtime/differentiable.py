"""A function whose gradient is asked for later, by another library's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from scanengine._collector import without_full_collections
from scanengine._dump import dumping
from scanengine._locks import cached_property, new_lock
from scanengine.autodiff.gradients import zero_derivative
from scanengine.autodiff.reverse import active_values, pull_back
from scanengine.graph.node import Value
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Atom, dim
from scanengine.graph.walk import block
from scanengine.lowering.backend import Computation, Executable
from scanengine.ops import allreduce
from scanengine.ops.leaves import new_input
from scanengine.ops.movement import assume
from scanengine.runtime.function import Function
from scanengine.runtime.halves import Halves, cut, input_like, own_dims
from scanengine.runtime.preflight import guarded
from scanengine.runtime.traced import TracedProgram
from scanengine.runtime.variant import Variant
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.shapecheck.phases import Phases
from scanengine.tensor._patched import settled
from scanengine.tensor._shared import Storage, array_of
from scanengine.tensor._turns import in_turn

Positions = tuple[int, ...]


class Request(NamedTuple):
    """Which gradient: that of the `seeded` results, by the `wanted` arguments."""

    wanted: Positions
    seeded: Positions


class Tape(NamedTuple):
    """What a forward pass has kept for one `request`."""

    request: Request
    passes: _Passes
    dims: dict[Atom, int]
    residuals: list[Any]


class Differentiable:
    """A pure function of arrays: the original's shared variables follow its arguments.

    Their new values follow its results. Arrays stay on the device.
    """

    def __init__(self, original: Function) -> None:
        self._original = original
        traced = original._traced
        self.function = _with_shared_as_arguments(original) if traced.shared else original
        self.results = traced.outputs
        self.has_updates = bool(traced.updated)
        self.updated = tuple(traced.shared.index(x) for x in traced.updated if x in traced.shared)
        """The positions, among the shared variables, of those that a call replaces."""
        self._passes: dict[tuple[Variant, Request], _Passes | None] = {}
        self._pullbacks: dict[Request, Differentiable] = {}
        self._compiling = new_lock()

    def shared_arrays(self) -> list[Any]:
        if not (storages := self._original._storages):
            return []
        arrays = map(settled, list(map(array_of, storages)))
        return [s.move(x, self.function._backend.resident) for s, x in zip(storages, arrays, strict=True)]

    def forward(self, arrays: Sequence[Any], request: Request | None = None) -> tuple[list[Any], Tape | None]:
        """The results, and a tape if there is a `request` that one can serve."""
        function = self.function
        if request and request.wanted and request.seeded:
            checked, (variant, dims) = function._checked(arrays, {})
            if (passes := self._passes_for(variant, request)) and passes.serves(dims):
                found = function._execute(passes.forward, checked, dims)
                count = len(function._traced.outputs)
                return found[:count], Tape(request, passes, dims, found[count:])
        return function(*arrays), None

    def forward_and_update(
        self, arguments: Sequence[Any], request: Request
    ) -> tuple[list[Any], Tape | None, list[Any]]:
        """`forward` on the shared variables, which it then updates. Also gives their old arrays."""

        def work() -> tuple[list[Any], Tape | None, list[Any]]:
            shared = self.shared_arrays()
            found, tape = self.forward([*arguments, *shared], request)
            Storage.replace_all(self._original._updated, found[len(self.results) :])
            return found, tape, shared

        return in_turn(self._original._claim, work)

    def backward(
        self, arrays: Sequence[Any], request: Request, cotangents: Sequence[Any], tape: Tape | None
    ) -> list[Any]:
        """The gradients. Without a tape for this very request, the forward pass runs again."""
        if tape is None or tape.request != request:
            _, tape = self.forward(arrays, request)
        if tape is None:
            return self.pullback(request).forward([*arrays, *cotangents])[0]
        inputs = [*arrays, *cotangents, *tape.residuals]
        more = {atom: inputs[at].shape[axis] for atom, at, axis in tape.passes.dims}
        dims = tape.dims | more if more else tape.dims  # the executor knows the same dims by identity
        return self.function._execute(tape.passes.backward, inputs, dims)

    def pullback(self, request: Request) -> Differentiable:
        """The gradients as a function of the arguments and the cotangents, for higher orders."""
        if request not in self._pullbacks:
            traced = self.function._traced
            results = [traced.outputs[at] for at in request.seeded]
            cotangents = [new_input(y.dtype, tuple(dim(None).size for _ in y.shape)) for y in results]
            gradients = _gradients(traced, request, list(map(_conformed, cotangents, results)))
            function = _like(self.function, [*traced.arguments, *cotangents], gradients)
            self._pullbacks[request] = Differentiable(function)
        return self._pullbacks[request]

    def connected(self, request: Request) -> Request:
        """`request`, less the arguments and the results that no path of floats joins."""
        traced = self.function._traced
        results = [traced.outputs[at] for at in request.seeded]
        arguments = [traced.arguments[at] for at in request.wanted]
        active = active_values(block(results, None), results, arguments, ())
        return Request(
            tuple(at for at, x in zip(request.wanted, arguments, strict=True) if x in active),
            tuple(at for at, y in zip(request.seeded, results, strict=True) if y in active),
        )

    def _passes_for(self, variant: Variant, request: Request) -> _Passes | None:
        key = variant, request
        if key not in self._passes:
            with self._compiling, without_full_collections():
                if key not in self._passes:
                    self._passes[key] = _passes(self.function, variant, request)
        return self._passes[key]


class _Passes:
    """Both halves, each compiled when it is first needed."""

    def __init__(self, function: Function, halves: Halves, phases: Phases) -> None:
        self._backend, self._settings = function._backend, function._settings
        self._halves, self._phases = halves, phases
        self._has_own_checks = len(phases.on_shapes) > len(function._phases.on_shapes)
        known = [atom for atom, _, _ in own_dims(function._traced.arguments, ())]
        self.dims = own_dims(halves.backward.inputs, known)
        """The sizes of cotangents and residuals that the arguments' shapes do not give."""

    def serves(self, dims: dict[Atom, int]) -> bool:
        """Whether the shapes also fit the user's own gradient rules."""
        return not (self._has_own_checks and self._phases.first_broken(dims))

    @cached_property
    def forward(self) -> Executable:
        return self._compiled(self._halves.forward)

    @cached_property
    def backward(self) -> Executable:
        return self._compiled(self._halves.backward)

    def _compiled(self, half: Computation) -> Executable:
        with without_full_collections():
            return self._backend.compile(half, self._settings)


def _passes(function: Function, variant: Variant, request: Request) -> _Passes | None:
    """None where the backward pass has guards or sums over ranks, which only a whole function makes."""
    traced, settings = function._traced, function._settings
    if traced.allreduces or settings.check_finite:
        return None
    results = [traced.outputs[at] for at in request.seeded]
    cotangents = tuple(map(input_like, results))
    try:
        gradients = _gradients(
            traced, request, [assume(g, y.shape) for g, y in zip(cotangents, results, strict=True)]
        )
    except ValueError:  # a refused gradient, which is an error only if it is asked for
        return None
    joint = TracedProgram((*traced.arguments, *cotangents), (), (*traced.outputs, *gradients), (), ())
    phases, own = Phases(joint.roots, strict_dims=settings.strict_dims), function._phases
    if {site.node for site in phases.on_floats + phases.on_integers} - {
        site.node for site in own.on_floats + own.on_integers
    }:
        return None
    whole = guarded(joint, own.on_floats, "runtime", variant.assumptions.atoms)
    with dumping(settings.dump_dir, "joint"):
        roots = function._backend.optimise(whole.roots, settings)
    whole = whole._replace(token=whole.token and roots[0], outputs=roots[len(roots) - len(whole.outputs) :])
    return _Passes(function, cut(whole, len(traced.arguments), len(traced.outputs)), phases)


def _gradients(traced: TracedProgram, request: Request, cotangents: Sequence[Value]) -> list[Value]:
    seeds = [
        (traced.outputs[at], cotangent) for at, cotangent in zip(request.seeded, cotangents, strict=True)
    ]
    wanted = [traced.arguments[at] for at in request.wanted]
    return [found or zero_derivative(x) for x, found in zip(wanted, pull_back(seeds, wanted), strict=True)]


def _conformed(cotangent: Value, result: Value) -> Value:
    checks = Checks("a cotangent", cotangent, result)
    checks.same_shape(cotangent.shape, result.shape, Code.SPECIFIED)
    return checks.attach(assume(cotangent, result.shape))


def _with_shared_as_arguments(function: Function) -> Function:
    traced = function._traced
    arguments = {x: input_like(x) for x in traced.shared}
    roots = Rebuilder(values=arguments).run((*traced.outputs, *traced.updates))
    return _like(function, [*traced.arguments, *arguments.values()], roots)


def _like(function: Function, inputs: Sequence[Value], outputs: Sequence[Value]) -> Function:
    """Another function, with the settings of `function`."""
    in_order, allreduces = allreduce.in_turn(outputs)
    traced = TracedProgram(tuple(inputs), (), tuple(in_order), (), (), allreduces)
    return Function(traced, list, function._settings, False, function.name)
