"""A compiled program, ready to be called from any thread."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from scanengine._dump import dump
from scanengine.executor.assemble import Assembler
from scanengine.executor.records import Result
from scanengine.graph.node import Array
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Dim, Shape, Substitution
from scanengine.lowering.backend import BufferRecord, Outcome, OutOfMemory, buffer_record
from scanengine.lowering.explain import describe_buffers, describe_statements
from scanengine.lowering.program import Loop, Program, buffers_of, flattened
from scanengine.lowering.views import Buffer, Role
from scanengine.ops.control import Fault
from scanengine.perform import Bytecode, Memory, Stopped, Workspace


class CompiledProgram(ABC):
    """Each call borrows a workspace, whose memory stays allocated for the next."""

    def __init__(self, program: Program, slots: Mapping[Buffer, int], assembler: Assembler) -> None:
        self._program = program
        self._slots = slots
        self._assembler = assembler
        steps = describe_statements(program.body, Substitution({}), lambda loop: "")
        dump("kernels.txt", lambda: "\n".join(map(str.rstrip, steps)))
        assembler.statements(program.body)
        self._results = []
        for view in program.results:
            dtype = view.source.dtype
            result = Result(slots[view.buffer], view.offset * dtype.itemsize, list(view.shape))
            self._results.append((dtype, assembler.record(result)))
        self._constants: list[Any] = []
        self._idle: list[Workspace] = []

    def link(self, memory: Memory, threads: int) -> None:
        """Finish the bytecode, once the device has filled in the addresses of its code."""
        assembler, inputs = self._assembler, self._program.inputs
        used = dict.fromkeys(buffer for each in flattened(self._program.body) for buffer in buffers_of(each))
        for buffer in used:
            if buffer.role is Role.CONSTANT and buffer.contents is not None:
                address, owner = self.upload(buffer.contents)
                assembler.registers[assembler.register(buffer.address)] = address
                self._constants.append(owner)
        self._memory = memory
        self.bytecode = Bytecode(
            inputs=[assembler.register(buffer.address) for buffer in inputs],
            mirrors=[
                assembler.register(assembler.mirrors[b]) if b in assembler.mirrors else -1 for b in inputs
            ],
            code=assembler.code,
            registers=assembler.registers,
            dims=[(atom, register) for atom, register in assembler.atoms.items() if isinstance(atom, Dim)],
            results=self._results,
            slots=max(self._slots.values(), default=-1) + 1,
            timers=len(assembler.timed),
            threads=threads,
        )

    @abstractmethod
    def upload(self, array: Array) -> tuple[int, Any]:
        """The address of `array` on the device, and the object that keeps it there."""

    @abstractmethod
    def strategy(self, loop: Loop) -> str:
        """How the device runs `loop`, for `explain`."""

    def result_shapes(self, dims: Mapping[Atom, int]) -> list[Shape]:
        known = Substitution(dims)
        return [known.shape(view.shape) for view in self._program.results]

    def given_stream(self) -> int | None:
        """The stream that a GPU's caller has named. A call that has one does not wait for its work."""
        return None

    def run(self, arrays: Sequence[Any], dims: Mapping[Atom, int]) -> Outcome:
        stream = self.given_stream()
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.bytecode, self._memory)
        try:
            results = workspace.run(arrays, dims, stream or 0, waits=stream is None)
        except Stopped as stop:
            if stop.requested is None:
                statement, registers = self._assembler.failures[stop.number]
                fault = Fault(statement.check, [workspace.read(each) for each in registers])
                self._idle.append(workspace)
                raise fault from None
            workspace.release()
            origin = self._assembler.reserved[stop.number].origin
            raise OutOfMemory(origin, stop.requested, self.buffers(dims)) from None
        except BaseException:
            workspace.release()  # and never use it again: Ctrl-C may have left a kernel half done
            raise
        seconds = self._seconds(workspace) if self._assembler.profile else None
        outcome = Outcome(results, workspace.launches, workspace.peak_bytes, seconds)
        self._idle.append(workspace)
        return outcome

    def _seconds(self, workspace: Workspace) -> dict[Origin, float]:
        """A fused kernel's time is divided equally among its nodes."""
        seconds: dict[Origin, float] = defaultdict(float)
        for origins, spent in zip(self._assembler.timed, workspace.seconds(), strict=True):
            for origin in origins:
                seconds[origin] += spent / len(origins)
        return seconds

    def buffers(self, dims: Mapping[Atom, int]) -> list[BufferRecord]:
        known = Substitution(dims)
        return [buffer_record(buffer.name, buffer.type, buffer.origin, known) for buffer in self._slots]

    def explain(self, dims: Mapping[Atom, int]) -> str:
        by_slot = defaultdict(list)
        for slot, record in zip(self._slots.values(), self.buffers(dims), strict=True):
            by_slot[slot].append(record)
        schedule = describe_statements(self._program.body, Substitution(dims), self.strategy)
        return "\n".join([*schedule, *describe_buffers(by_slot)])
