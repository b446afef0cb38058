"""Running a program whose updates are made in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from scanengine._config import Config
from scanengine._locks import cached_property
from scanengine.graph.sizes import Atom, as_atom
from scanengine.lowering.backend import Backend, Computation, Executable, Outcome
from scanengine.runtime.in_place.plan import InPlaceUpdate, plan_updates
from scanengine.runtime.traced import TracedProgram
from scanengine.tensor._patched import Patch, Patched, is_private
from scanengine.tensor._shared import storage_of

Dims = Mapping[Atom, int]


def compile_with_updates(
    computation: Computation, traced: TracedProgram, backend: Backend, settings: Config
) -> Executable:
    """`computation` is `traced` as a device takes it. The result for an update may be a `Patched`."""
    if backend.name == "reference":  # the oracle copies
        return backend.compile(computation, settings)
    positions = {x: at for at, x in enumerate(traced.inputs)}
    outputs = enumerate(traced.updated, len(traced.outputs))
    computation, choices = plan_updates(
        computation, {at: positions[x] for at, x in outputs if x in positions}
    )
    program = backend.compile(computation, settings)
    updates = [_Update(choice, traced, backend, settings) for choice in choices]
    return _InPlaceProgram(program, updates) if updates else program


class _Update:
    """The compiled parts of one update."""

    def __init__(
        self, choice: InPlaceUpdate, traced: TracedProgram, backend: Backend, settings: Config
    ) -> None:
        self.output, self.input, recipe, self.needs_spare = choice
        self.operand_count = len(recipe.operands)
        storage = storage_of(traced.inputs[self.input])
        assert storage is not None
        self._storage, self._backend, self._settings = storage, backend, settings
        *rest, self._old = recipe.inputs
        self._reads_new_array = len(rest) > self.operand_count
        self._dims = [
            (atom, at, axis)
            for at, x in enumerate(rest[: self.operand_count])
            for axis, size in enumerate(x.shape)
            if (atom := as_atom(size))
        ]
        self._writer = backend.compile(Computation(tuple(recipe.inputs), None, (recipe.result,), 1), settings)

    @cached_property
    def copier(self) -> Executable:
        return self._backend.compile(Computation((self._old,), None, (self._old,)), self._settings)

    def take_spare(self) -> Any:
        spare = self._storage.take_spare()
        return None if spare is None else self._backend.resident(spare.settled())

    def patch(self, operands: list[Any], new: Any, dims: Dims) -> Patch:
        if self._dims:
            dims = {**dims, **{atom: operands[at].shape[axis] for atom, at, axis in self._dims}}
        if self._reads_new_array:
            operands = [*operands, new]

        def write(array: Any) -> None:
            self._writer.run([*operands, array], dims)

        return Patch(write, lambda array: self.copier.run([array], dims).arrays[0])


class _InPlaceProgram:
    """An `Executable`. Its caller must have the turn at the variables that it updates."""

    def __init__(self, program: Executable, updates: Sequence[_Update]) -> None:
        self._program = program
        self._updates = updates
        self._operand_count = sum(update.operand_count for update in updates)
        self.explain, self.buffers = program.explain, program.buffers

    def run(self, arrays: list[Any], dims: Dims) -> Outcome:
        staged, spares, copied_bytes = [], [], 0
        for update in self._updates:
            spare = update.take_spare()
            # The user may yet write to an array that is borrowed, so no later value can be made from it.
            old = arrays[update.input] if is_private(arrays, update.input, others=1) else None
            if (spare if update.needs_spare else old) is None:
                [copy], _, nbytes, _ = update.copier.run([arrays[update.input]], dims)
                old, spare = (old, copy) if update.needs_spare else (copy, spare)
                copied_bytes += nbytes
            staged.append((update, old, spare))
            spares += [spare] if update.needs_spare else []
        outcome = self._program.run(arrays + spares, dims)

        count = len(outcome.arrays) - self._operand_count
        results, operands = outcome.arrays[:count], outcome.arrays[count:]
        for update, old, spare in staged:
            patch = update.patch(operands[: update.operand_count], spare, dims)
            del operands[: update.operand_count]
            if update.needs_spare:
                value = Patched(spare, None, None if old is None else Patched(old, patch))
            else:
                value = Patched(old, patch, None if spare is None else Patched(spare, patch))
            results.insert(update.output, value)
        return outcome._replace(arrays=results, peak_bytes=outcome.peak_bytes + copied_bytes)
