"""The NumPy interpreter: slow, plain, and the oracle for every pass and backend."""

from __future__ import annotations

import math
import sys
import time
from collections import ChainMap, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from scanengine._config import Config
from scanengine._dump import dumping
from scanengine.graph.dtypes import FLOATS
from scanengine.graph.node import Array, Node, Scalar, Scope, Value
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Size, Substitution
from scanengine.lowering.backend import BufferRecord, Computation, Outcome, OutOfMemory, buffer_record
from scanengine.ops.control import Cond, Fault, Guard
from scanengine.ops.leaves import Input, Parameter
from scanengine.ops.predicates import ALWAYS, Branch
from scanengine.ops.regions import regions_of
from scanengine.ops.scan import Scan
from scanengine.passes.pipeline import REQUIRED, optimise
from scanengine.passes.rewrite import PassTarget, Roots
from scanengine.tensor._shared import on_host

Environment = MutableMapping[Value, Array]


class ReferenceBackend:
    name = "reference"

    def optimise(self, roots: Roots, settings: Config) -> Roots:
        return optimise(roots, REQUIRED, PassTarget(None))

    def compile(self, computation: Computation, settings: Config) -> Interpreter:
        assert not computation.overwritten
        roots = computation.roots
        if not computation.is_optimised:
            with dumping(settings.dump_dir, "reference"):
                roots = self.optimise(roots, settings)
        return Interpreter(computation.inputs, roots, len(computation.outputs), profile=settings.profile)

    def resident(self, array: Any) -> Array:
        return on_host(array)


class _Evaluation:
    """The nodes of a step or of the whole graph, in order."""

    def __init__(self, roots: Sequence[Value], scope: Scope | None) -> None:
        self.regions = regions_of(roots, scope)
        self.nodes = [node for node in self.regions.order if not isinstance(node.op, Input | Parameter)]


class Interpreter:
    """Evaluates `roots`, and returns the last `count` of them."""

    def __init__(
        self, inputs: Sequence[Value], roots: Sequence[Value], count: int, *, profile: bool = False
    ) -> None:
        self._profile = profile
        self._inputs = inputs
        self._roots = roots
        self._outputs = roots[len(roots) - count :]
        self._blocks: dict[Scan | None, _Evaluation] = {None: _Evaluation(roots, None)}

    def run(self, arrays: Sequence[Any], dims: Mapping[Atom, int]) -> Outcome:
        call = _Run(self._blocks, dims, defaultdict(float) if self._profile else None)
        known: Environment = dict(zip(self._inputs, arrays, strict=True))
        with np.errstate(all="ignore"):
            try:
                call.run_block(self._blocks[None], known)
                results = [call.copy(x, known[x]) for x in self._outputs]
            except OutOfMemory as error:
                error.buffers = self.buffers(dims)
                raise
        return Outcome(results, call.launches, call.peak_bytes, call.seconds)

    def buffers(self, dims: Mapping[Atom, int]) -> list[BufferRecord]:
        known = Substitution(dims)
        values = (x for node in self._blocks[None].nodes if node.inputs for x in node.outputs)
        return [buffer_record(x.name or x.op.label, x.type, x.node.origin, known) for x in values]

    def explain(self, dims: Mapping[Atom, int]) -> str:
        return f"{len(self._blocks[None].nodes)} nodes, interpreted one by one in NumPy"


class _Run:
    def __init__(
        self,
        blocks: dict[Scan | None, _Evaluation],
        dims: Mapping[Atom, int],
        seconds: dict[Origin, float] | None,
    ) -> None:
        self.seconds = seconds
        self._blocks = blocks
        self._dims = dims
        self._held = 0
        self.peak_bytes = 0
        self.launches = 0

    def _sizes(self, known: Environment) -> Substitution:
        def read(atom: Atom) -> Size:
            return int(known[atom.value]) if isinstance(atom, Scalar) else self._dims[atom]

        return Substitution({}, read)

    def _hold(self, count: int) -> None:
        self._held += count
        self.peak_bytes = max(self.peak_bytes, self._held)

    def copy(self, value: Value, array: Array) -> Array:
        try:
            return np.array(array, order="C")
        except MemoryError:
            raise OutOfMemory(value.node.origin, array.nbytes, []) from None

    def run_block(self, block: _Evaluation, known: Environment) -> None:
        sizes = self._sizes(known)

        def is_taken(branch: Branch) -> bool:
            condition, taken = branch
            return (
                bool(known[condition] if isinstance(condition, Value) else sizes.number(condition)) == taken
            )

        for node in block.nodes:
            predicate = block.regions[node]
            if predicate is ALWAYS or any(all(map(is_taken, path)) for path in predicate.paths):
                results = self._evaluate(node, tuple(map(sizes.number, node.sizes)), known)
                known.update(zip(node.outputs, results, strict=True))

    def _evaluate(self, node: Node, sizes: tuple[int, ...], known: Environment) -> Sequence[Array]:
        match node.op:
            case Scan() as loop:
                if loop.stop is None:
                    self._try_stacks(node, loop, sizes[0], known)
                return self._run_loop(loop, sizes[0], known)
            case Cond():
                return [known[node.inputs[1 if known[node.inputs[0]] else 2]]]
            case Guard(check):
                if sizes[0]:
                    raise Fault(check, sizes[1:])
                return [known[node.inputs[0]]]
        began = time.perf_counter()
        try:
            found = node.op.evaluate(sizes, *(known[x] for x in node.inputs))
        except (MemoryError, ValueError) as error:
            value = node.outputs[0]
            requested = math.prod(map(self._sizes(known).number, value.shape)) * value.dtype.itemsize
            if isinstance(error, MemoryError) or requested > sys.maxsize:
                raise OutOfMemory(node.origin, requested, []) from None
            raise
        if self.seconds is not None:
            self.seconds[node.origin] += time.perf_counter() - began
        results = found if isinstance(found, list) else [found]
        for result in results:
            if node.inputs and result.base is None:
                self.launches += result.dtype in FLOATS
                self._hold(result.nbytes)
        return results

    def _try_stacks(self, node: Node, loop: Scan, length: int, known: Environment) -> None:
        """Rows are kept one by one, which would take hours to show that they cannot all fit."""
        for value, _ in loop.stacks:
            nbytes = length * math.prod(map(self._sizes(known).number, value.shape)) * value.dtype.itemsize
            try:
                np.empty(nbytes, np.uint8)
            except (MemoryError, ValueError):
                raise OutOfMemory(node.origin, nbytes, []) from None

    def _run_loop(self, loop: Scan, length: int, outside: Environment) -> list[Array]:
        if loop not in self._blocks:
            self._blocks[loop] = _Evaluation(loop.step_results(), loop.scope)
        states = [outside[carry.initial] for carry in loop.carries]
        rows: list[list[Array]] = []
        for position in range(length)[:: -1 if loop.reverse else 1]:
            held = self._held
            known = ChainMap({loop.step: np.array(position, np.int64)}, outside)
            known.update((carry.current, state) for carry, state in zip(loop.carries, states, strict=True))
            known.update(
                (sequence.row, outside[sequence.source][position, ...]) for sequence in loop.sequences
            )
            self.run_block(self._blocks[loop], known)
            states = [known[carry.next] for carry in loop.carries]
            if loop.stacks:
                rows.append([known[stack.value] for stack in loop.stacks])
            self._held = held + sum(known[stack.value].nbytes for stack in loop.stacks)
            if loop.stop is not None and known[loop.stop]:
                length = position + 1
                break
        self._hold(sum(state.nbytes for state in states))
        sizes = self._sizes(outside)
        stacked = [
            np.array([row[index] for row in rows[:: -1 if loop.reverse else 1]], value.dtype).reshape(
                length, *map(sizes.number, value.shape)
            )
            for index, (value, _) in enumerate(loop.stacks)
        ]
        return [*states, *stacked, np.array(length, np.int64)]
