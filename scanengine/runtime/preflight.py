"""Running the integer part of a program on the host, for the sake of its checks alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from scanengine._config import Config
from scanengine.graph.node import Value
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import Atom, Size, Substitution
from scanengine.graph.walk import ancestors
from scanengine.lowering.backend import Backend, Computation
from scanengine.ops.leaves import new_input
from scanengine.runtime.traced import TracedProgram
from scanengine.shapecheck.guards import with_guards
from scanengine.shapecheck.sites import CheckSite


def guarded(
    traced: TracedProgram,
    sites: Sequence[CheckSite],
    phase: str,
    atoms: Mapping[Atom, Size],
    unknowable: Collection[Value] = (),
) -> Computation:
    """The program as a device takes it: with `atoms` substituted, and a guard for each of `sites`."""
    known = Substitution(atoms)
    inputs = {}
    for old in traced.inputs:
        with inherit(old.node.origin):
            inputs[old] = new_input(old.dtype, known.shape(old.shape), old.name)
    token, outputs = with_guards(
        traced.roots, sites, phase, unknowable=unknowable, values=inputs, atoms=atoms
    )
    return Computation(tuple(inputs.values()), token, outputs)


class Preflight:
    """The guards of a computation, none of which may depend on a float, and nothing else of it."""

    def __init__(self, computation: Computation, host: Backend, settings: Config) -> None:
        assert computation.token is not None
        read = set(ancestors([computation.token]))
        inputs = {at: x for at, x in enumerate(computation.inputs) if x.node in read and not x.is_float}
        self.positions = list(inputs)
        self._resident = host.resident
        self.executable = host.compile(Computation(tuple(inputs.values()), computation.token, ()), settings)

    def run(self, arrays: Sequence[Any], dims: Mapping[Atom, int]) -> None:
        """Raises the `Fault` of the first guard that fires."""
        self.executable.run([self._resident(arrays[at]) for at in self.positions], dims)
