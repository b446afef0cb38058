"""`function`, and the callable that it returns."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy import ndarray

from scanengine import _world
from scanengine._collector import without_full_collections
from scanengine._config import PATHS, Config, config
from scanengine._locks import new_lock
from scanengine.autodiff.gradients import variables_in
from scanengine.gpu.arrays import is_on_gpu
from scanengine.graph.origin import current_origin
from scanengine.graph.printing import titled
from scanengine.graph.sizes import Atom
from scanengine.loops.protocol import Updates, read_updates, refuse_as_output
from scanengine.lowering.backend import Executable, OutOfMemory
from scanengine.ops.control import Fault
from scanengine.passes.verify import is_verifying, verify
from scanengine.runtime.devices import AutoBackend, backend_for, to_argument
from scanengine.runtime.diagnosis import Diagnosis
from scanengine.runtime.profile import Profile
from scanengine.runtime.specialise import Specialiser
from scanengine.runtime.traced import TracedProgram, close_over
from scanengine.runtime.unrolled import warn_if_unrolled
from scanengine.runtime.variant import Variant
from scanengine.shapecheck.arguments import Declaration, match_dims
from scanengine.shapecheck.faults import Failure
from scanengine.shapecheck.phases import Phases
from scanengine.tensor._convert import as_tensor
from scanengine.tensor._patched import Patched, settled
from scanengine.tensor._shared import Storage, array_of, storage_of
from scanengine.tensor._turns import Claim, in_turn
from scanengine.tensor._variable import SymbolicShape, TensorVariable

_MAX_SIGNATURES = 1024
_shape_of = operator.attrgetter("shape")


@dataclass
class Stats:
    compiles: int = 0
    """How many times the function has generated code."""
    launches: int = 0
    """The floating-point kernels that the last call started."""
    peak_bytes: int = 0
    """The most that the last call's buffers held."""


class _Plan(NamedTuple):
    """What holds for every call with one set of shapes, all of whose checks on shapes have passed."""

    variant: Variant
    dims: dict[Atom, int]


class Function:
    """A compiled program. Make one with `function`."""

    def __init__(
        self, traced: TracedProgram, layout: Any, settings: Config, allow_downcast: bool, name: str | None
    ) -> None:
        """`layout` is None for no result, ``...`` for a bare one, or a list of keys for a dict."""
        self.name = name
        self.stats = Stats()
        self.profile = Profile() if settings.profile else None
        """The time of all calls by line of source, if the function was made under ``config.profile``."""
        self._traced = traced
        self._layout = layout
        self._settings = settings
        self._allow_downcast = allow_downcast
        self._phases = Phases(traced.roots, strict_dims=settings.strict_dims)
        self._backend = backend_for(settings.device)
        self._diagnosis = Diagnosis(traced, self._phases, self._backend, settings, current_origin())
        if site := self._phases.first_broken({}):
            raise self._diagnosis.of_build(site)
        if is_verifying():
            verify(traced.roots, "as written", is_written=True)
        self._specialiser = Specialiser(traced.roots)
        self._variants: list[Variant] = []
        self._plans: dict[tuple[tuple[int, ...], ...], _Plan] = {}
        self._arguments = [
            Declaration(x, titled("argument", x.name, at)) for at, x in enumerate(traced.arguments)
        ]
        self._dtypes = [x.dtype for x in traced.arguments]
        self._shared = [Declaration(x, titled("shared variable", x.name)) for x in traced.shared]
        self._storages = _storages(traced.shared)
        self._updated = _storages(traced.updated)
        # Two calls must not mix their sums over ranks either.
        writes = frozenset[object]([*self._updated, *([_world] if traced.allreduces else [])])
        self._claim = Claim(writes, frozenset(self._storages))
        self._planning = new_lock()

    @property
    def device(self) -> str:
        """Where the function runs: ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"reference"``.

        With ``"auto"``, the first call settles it. Until then it is the GPU, if one can be used.
        """
        return self._backend.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._claim.writes:
            outputs = in_turn(self._claim, self._run_and_update, args, kwargs)
        else:
            outputs = self._run(args, kwargs)
        layout = self._layout
        if layout is ...:
            return outputs[0]
        return (
            outputs if layout is list else None if layout is None else dict(zip(layout, outputs, strict=True))
        )

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the preflight alone: raise what a call would raise before its first kernel."""
        self._checked(args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The schedule for these arguments: what was hoisted and fused, the buffers, and each loop."""
        _, (variant, dims) = self._checked(args, kwargs)
        phases = self._phases
        checks = (
            f"checks: {len(phases.on_shapes)} on shapes, {len(phases.on_integers)} on integers, "
            f"{len(phases.on_floats)} by guards"
        )
        return f"{self!r}\n{checks}\n{variant.program.explain(dims)}"

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {name: value for name, value in vars(self._settings).items() if name not in PATHS}
        return _restore, (self._traced, self._layout, settings, self._allow_downcast, self.name)

    def __repr__(self) -> str:
        return f"<function{f' {self.name}' if self.name else ''} on {self.device}>"

    def _run_and_update(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        count = len(self._traced.outputs)
        with (_world.current if self._traced.allreduces else _world.ALONE).together():
            results = self._run(args, kwargs)
        Storage.replace_all(self._updated, results[count:])
        return results[:count]

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """An array for each root: the outputs, then the updates."""
        arrays, (variant, dims) = self._checked(args, kwargs)
        if self._storages:
            resident = self._backend.resident
            for at, storage in enumerate(self._storages, len(self._arguments)):
                arrays[at] = storage.move(arrays[at], resident)
        results = self._execute(variant.program, arrays, dims)
        count = len(self._traced.outputs)
        if count and type(results[0]) is not ndarray and not any(map(is_on_gpu, (*args, *kwargs.values()))):
            results[:count] = [result.get() for result in results[:count]]
        return results

    def _execute(self, program: Executable, arrays: list[Any], dims: dict[Atom, int]) -> list[Any]:
        stats = self.stats
        try:
            results, stats.launches, stats.peak_bytes, seconds = program.run(arrays, dims)
        except Fault as fault:
            raise self._diagnosis.of_guard(fault, arrays, dims, program.buffers(dims)) from None
        except OutOfMemory as error:
            raise self._diagnosis.of_memory(error, arrays, dims) from None
        if self.profile is not None:
            self.profile.add(seconds or {})
        return results

    def _checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], _Plan]:
        """The arguments' and shared variables' arrays, and their plan, after the whole preflight."""
        self.stats.launches = 0
        arrays = self._in_order(args, kwargs) if kwargs or len(args) != len(self._dtypes) else list(args)
        for at, dtype in enumerate(self._dtypes):
            given = arrays[at]
            if not (type(given) is ndarray and given.dtype is dtype and given.flags.carray):
                arrays[at] = to_argument(
                    given, self._arguments[at], self._backend, allow_downcast=self._allow_downcast
                )
        # This runs no bytecode, so another thread's updates are seen all together or not at all.
        arrays += map(array_of, self._storages)
        if Patched in map(type, arrays):
            arrays = list(map(settled, arrays))
        shapes = tuple(map(_shape_of, arrays))
        plan = self._plans.get(shapes) or self._plan(arrays, shapes)
        preflight = plan.variant.preflight
        if preflight is not None:
            try:
                preflight.run(arrays, plan.dims)
            except Fault as fault:
                raise self._diagnosis.of_preflight(fault, arrays, plan.dims) from None
        return arrays, plan

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = [declaration.value.name for declaration in self._arguments]
        rest = names[len(args) :]
        if len(args) + len(kwargs) != len(names) or set(kwargs) != set(rest):
            expected = ", ".join(name or "_" for name in names)
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise TypeError(
                f"the function takes {len(names)} argument(s) ({expected}), but was given {given}"
            )
        return [*args, *(kwargs[name] for name in rest if name is not None)]

    def _plan(self, arrays: Sequence[Any], shapes: tuple[tuple[int, ...], ...]) -> _Plan:
        dims = match_dims(self._arguments + self._shared, shapes)
        if isinstance(dims, Failure):
            raise self._diagnosis.of_arguments(dims, arrays)
        if site := self._phases.first_broken(dims):
            raise self._diagnosis.of_shapes(site, arrays, dims)
        with self._planning:
            variant = next((each for each in self._variants if each.assumptions.hold(dims)), None)
            if variant is None:
                if isinstance(self._backend, AutoBackend):
                    self._backend.choose(self._traced.roots, dims, arrays)
                assumptions = self._specialiser.assumptions_for(dims)
                variant = Variant(self._traced, self._phases, assumptions, self._backend, self._settings)
                self._variants.append(variant)
                self.stats.compiles += 1
            if len(self._plans) >= _MAX_SIGNATURES:
                self._plans.clear()
            return self._plans.setdefault(shapes, _Plan(variant, dims))


def _restore(traced: TracedProgram, layout: Any, settings: dict[str, Any], *rest: Any) -> Function:
    return Function(traced, layout, Config(vars(config) | settings), *rest)


def _storages(values: Sequence[Any]) -> list[Storage]:
    return [storage for value in values if (storage := storage_of(value))]


def function(
    inputs: Sequence[TensorVariable],
    outputs: Any = None,
    *,
    updates: Any = None,
    givens: Any = None,
    device: str | None = None,
    allow_input_downcast: bool = False,
    on_unused_input: str = "warn",
    no_default_updates: Any = False,
    name: str | None = None,
) -> Function:
    """Compile the graph from `inputs` to `outputs`: one variable, a list, a dict or None.

    Parameters
    ----------
    updates
        New values for shared variables, as a mapping or pairs. They apply together, and only
        if the whole call succeeds.
    givens
        Variables to replace before compiling, as a mapping or pairs.
    device
        ``"cpu"``, ``"cuda"``, ``"cuda:N"``, ``"reference"`` or ``"auto"``; by default ``config.device``.
    allow_input_downcast
        Cast arguments even where NumPy does not call that safe.
    on_unused_input
        ``"warn"``, ``"raise"`` or ``"ignore"``.
    no_default_updates
        Keep random streams from advancing.

    Raises
    ------
    MissingInputError
        If the outputs need a variable that is neither an input nor shared.

    Examples
    --------
    >>> x = T.vector("x")
    >>> se.function([x], [x.sum(), x.max()])([1, 2, 4])
    [array(7., dtype=float32), array(4., dtype=float32)]
    """
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"the inputs must be a list of variables, not {inputs!r}")
    if on_unused_input not in ("warn", "raise", "ignore"):
        raise ValueError(f"on_unused_input cannot be {on_unused_input!r}; use 'warn', 'raise' or 'ignore'")
    layout: Any
    if isinstance(outputs, Mapping):
        layout, results = list(outputs), list(outputs.values())
    elif isinstance(outputs, list | tuple) and not isinstance(outputs, SymbolicShape):
        layout, results = list, list(outputs)
    else:
        layout, results = (None, []) if outputs is None else (..., [outputs])
    if isinstance(outputs, Updates):
        refuse_as_output(outputs)
    pairs = list(givens.items() if isinstance(givens, Mapping) else givens or ())
    replaced = variables_in([old for old, _ in pairs], "givens")
    traced = close_over(
        variables_in(inputs, "the inputs"),
        [as_tensor(result) for result in results],
        read_updates(updates),
        {old: as_tensor(new) for old, (_, new) in zip(replaced, pairs, strict=True)},
        no_default_updates=no_default_updates,
        on_unused_input=on_unused_input,
    )
    warn_if_unrolled(traced.roots)
    settings = Config({**vars(config), **({} if device is None else {"device": device})})
    with without_full_collections():
        return Function(traced, layout, settings, bool(allow_input_downcast), name)
