"""From a call that went wrong to its error. Nothing here runs while all is well."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from scanengine._config import Config, config
from scanengine.graph.node import Value, scalars_in
from scanengine.graph.origin import Origin, current_origin
from scanengine.graph.sizes import Atom, Substitution
from scanengine.lowering.backend import Backend, BufferRecord, OutOfMemory
from scanengine.ops.control import Fault
from scanengine.runtime.devices import host_backend
from scanengine.runtime.preflight import Preflight, guarded
from scanengine.runtime.reference import ReferenceBackend
from scanengine.runtime.replay import replay
from scanengine.runtime.traced import TracedProgram
from scanengine.shapecheck.faults import Failure
from scanengine.shapecheck.phases import Phases
from scanengine.shapecheck.report import error_for, memory_error
from scanengine.shapecheck.sites import CheckSite
from scanengine.shapecheck.verbose import Evidence, Stored, stored

Dims = dict[Atom, int]


@dataclass(frozen=True)
class Diagnosis:
    """Each method returns the error to raise. `arrays` are the arguments, then the shared values."""

    traced: TracedProgram
    phases: Phases
    backend: Backend
    settings: Config
    made_at: Origin

    def of_build(self, site: CheckSite) -> Exception:
        return error_for(
            site.failure("build", {}), self.traced.roots, Evidence() if self._is_verbose else None
        )

    def of_arguments(self, failure: Failure, arrays: Sequence[Any]) -> Exception:
        return self._error(failure, None, arrays)

    def of_shapes(self, site: CheckSite, arrays: Sequence[Any], dims: Dims) -> Exception:
        """For a check on shapes. One on integers that was made earlier outside any loop comes first."""
        earlier = [
            each
            for each in self.phases.on_integers
            if all(x.node.serial < site.serial for x in (each.node.outputs[0], *_steps_of(each)))
        ]
        if earlier or scalars_in(site.quoted):
            fault = self._first_fault(
                [*earlier, site], self.phases.from_floats, ReferenceBackend(), arrays, dims
            )
            if fault and not fault.check.site.loops:
                return self._error(fault.check.failure(fault.facts, dims), fault.check.site, arrays)
        return self._error(site.failure("preflight", dims), site, arrays)

    def of_preflight(self, fault: Fault, arrays: Sequence[Any], dims: Dims) -> Exception:
        """For a check on integers. A later loop, independent of this one, may fail at an earlier step."""
        site, failure = fault.check.site, fault.check.failure(fault.facts, dims)
        unknowable, rivals = set(self.phases.from_floats), self.phases.on_integers
        latest: Fault | None = fault
        while latest and latest.check.site.loops:
            rival = latest.check.failure(latest.facts, dims)
            if rival.steps[:1] < failure.steps[:1]:  # under `vmap` alone there is no step
                site, failure = latest.check.site, rival
            unknowable |= self.phases.downstream(latest.check.site.loops[0].parameters())
            rivals = [
                x for x in rivals if x.serial > latest.check.site.serial and unknowable.isdisjoint(x.deciders)
            ]
            can_win = failure.steps[:1] > (0,) and any(each.loops for each in rivals)
            host = host_backend(self.backend)
            latest = self._first_fault(rivals, unknowable, host, arrays, dims) if can_win else None
        return self._error(failure, site, arrays)

    def of_guard(
        self, fault: Fault, arrays: Sequence[Any], dims: Dims, buffers: list[BufferRecord]
    ) -> Exception:
        return self._error(fault.check.failure(fault.facts, dims), fault.check.site, arrays, buffers)

    def of_memory(self, error: OutOfMemory, arrays: Sequence[Any], dims: Dims) -> Exception:
        buffers = [
            each._replace(nbytes=error.requested)
            if each.nbytes is None and each.origin == error.origin
            else each
            for each in error.buffers
        ]
        storage = self._storage(arrays, buffers) if self._is_verbose else None
        origin = self._at_this_call(error.origin)
        return memory_error(
            origin, error.requested, self.backend.name, self.traced.roots, Substitution(dims), storage
        )

    @property
    def _is_verbose(self) -> bool:
        return "high" in (self.settings.exception_verbosity, config.exception_verbosity)

    def _first_fault(
        self,
        sites: Sequence[CheckSite],
        unknowable: Collection[Value],
        host: Backend,
        arrays: Sequence[Any],
        dims: Dims,
    ) -> Fault | None:
        computation = guarded(self.traced, sites, "preflight", dims, unknowable)
        try:
            if computation.token is not None:
                Preflight(computation, host, self.settings).run(arrays, dims)
        except Fault as fault:
            return fault
        return None

    def _error(
        self,
        failure: Failure,
        site: CheckSite | None,
        arrays: Sequence[Any],
        buffers: Sequence[BufferRecord] = (),
    ) -> Exception:
        evidence = None
        if self._is_verbose:
            operands = replay(self.traced, site, arrays, failure.known) if site else []
            evidence = Evidence(operands, self._storage(arrays, buffers))
        blamed = self._at_this_call(failure.origin)
        return error_for(failure, self.traced.roots, evidence, blamed)

    def _at_this_call(self, origin: Origin) -> Origin:
        """A layer called on arrays compiles at its first call, but a fault belongs to the present one."""
        now = current_origin()
        is_cached = not (self.made_at.is_direct or now.is_direct) and origin.frame == self.made_at.frame
        return origin.called_from(now) if is_cached else origin

    def _storage(self, arrays: Sequence[Any], buffers: Sequence[BufferRecord]) -> dict[str, Sequence[Stored]]:
        inputs = [stored(*pair) for pair in zip(self.traced.inputs, arrays, strict=True)]
        count, held = len(self.traced.arguments), [each for each in buffers if each.nbytes != 0]
        return {"arguments": inputs[:count], "shared variables": inputs[count:], "buffers": held}


def _steps_of(site: CheckSite) -> Sequence[Value]:
    """All that the outermost loop around `site` computes, which a check in it may have to wait for."""
    return site.loops[0].step_results() if site.loops else ()
