"""One compiled form of a function: its preflight, and its program."""

from __future__ import annotations

from scanengine._collector import without_full_collections
from scanengine._config import Config
from scanengine._locks import cached_property, new_lock
from scanengine.lowering.backend import Backend, Executable
from scanengine.runtime.check_finite import finite_sites
from scanengine.runtime.devices import host_backend
from scanengine.runtime.in_place.program import compile_with_updates
from scanengine.runtime.preflight import Preflight, guarded
from scanengine.runtime.specialise import Assumptions
from scanengine.runtime.traced import TracedProgram
from scanengine.shapecheck.phases import Phases


class Variant:
    """Both halves are compiled when they are first needed, so `check` does not wait for the program."""

    def __init__(
        self,
        traced: TracedProgram,
        phases: Phases,
        assumptions: Assumptions,
        backend: Backend,
        settings: Config,
    ) -> None:
        self.assumptions = assumptions
        self._traced = traced
        self._phases = phases
        self._backend = backend
        self._settings = settings
        self._compiling = new_lock()

    @cached_property
    def program(self) -> Executable:
        # Threads that call at once wait for one compilation.
        with self._compiling, without_full_collections():
            return self._program

    @cached_property
    def preflight(self) -> Preflight | None:
        """None if no check depends on the values of integers."""
        with self._compiling, without_full_collections():
            return self._preflight

    @cached_property
    def _program(self) -> Executable:
        sites = self._phases.on_floats + (
            finite_sites(self._traced.roots) if self._settings.check_finite else []
        )
        computation = guarded(self._traced, sites, "runtime", self.assumptions.atoms)
        return compile_with_updates(computation, self._traced, self._backend, self._settings)

    @cached_property
    def _preflight(self) -> Preflight | None:
        phases = self._phases
        if not phases.on_integers:
            return None
        computation = guarded(
            self._traced, phases.on_integers, "preflight", self.assumptions.atoms, phases.from_floats
        )
        if computation.token is None:
            return None
        return Preflight(computation, host_backend(self._backend), self._settings)
