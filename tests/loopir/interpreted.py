"""A device that makes the CPU's loop IR, and interprets it where the CPU would compile it."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from scanengine.cpu import backend
from scanengine.cpu.assemble import CpuAssembler
from scanengine.cpu.libraries import LoadedCode
from scanengine.loopir import ir, pipeline
from scanengine.loopir.checked_memory import Pointer, uninitialised
from scanengine.loopir.interpret import evaluate, interpret
from scanengine.loopir.lower import work_function
from scanengine.lowering import program
from scanengine.lowering.backend import Outcome
from scanengine.ops.control import Fault
from scanengine.perform import Status


@contextmanager
def interpreting(passes=pipeline.PASSES):
    """Functions that are made and called inside use it. Yields a list, which gets their entry functions."""
    device = _Backend()
    with (
        mock.patch("scanengine.runtime.function.backend_for", return_value=device),
        mock.patch.object(pipeline, "PASSES", passes),
    ):
        yield device.entries


class _Backend(backend.CpuBackend):
    def __init__(self):
        super().__init__()
        self.entries = []

    def compile(self, computation, settings):
        with mock.patch.multiple(backend, CpuAssembler=_Assembler, build=lambda *_: LoadedCode({}, [])):
            compiled = super().compile(computation, settings)
        self.entries += [function for function, _ in compiled._cpu.entries.values()]
        compiled.run = lambda arrays, dims: _Call(compiled._program, compiled._cpu, arrays, dims).run()
        return compiled


class _Assembler(CpuAssembler):
    """Remembers the function that it makes of each statement."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.entries = {}

    def statement(self, statement):
        self._latest = statement
        super().statement(statement)

    def _record_for(self, function, addresses):
        self.entries[self._latest] = function, addresses
        return super()._record_for(function, addresses)


class _Call:
    """The executor's part. Each buffer has an array of its own, of just its size."""

    def __init__(self, lowered, assembler, arrays, dims):
        self._program, self._assembler = lowered, assembler
        self._values = {**dims, ir.REGISTERS: uninitialised(ir.REGISTERS.dtype, len(assembler.registers))}
        for statement in program.flattened(lowered.body):
            for buffer in program.buffers_of(statement):
                contents = np.empty(0, buffer.dtype) if buffer.contents is None else buffer.contents
                self._values[buffer] = Pointer(contents.ravel())
            self._values.update(dict.fromkeys(program.assigned_in([statement]), 0))
        self._values |= {
            x: Pointer(array.reshape(-1)) for x, array in zip(lowered.inputs, arrays, strict=True)
        }

    def run(self):
        self._block(self._program.body)
        return Outcome([self._result(view) for view in self._program.results], 0, 0)

    def _result(self, view):
        shape = tuple(map(self._size, view.shape))
        places = self._size(view.offset) + np.arange(np.prod(shape, dtype=int))
        return self._values[view.buffer].read(places).reshape(shape)

    def _size(self, size):
        return evaluate(size, self._values)

    def _block(self, statements):
        for statement in statements:
            self._statement(statement)

    def _statement(self, statement):
        values = self._values
        match statement:
            case program.Reserve(buffer, keeps):
                old, values[buffer] = values[buffer], uninitialised(buffer.dtype, self._size(buffer.count))
                if keeps:
                    values[buffer].array[: old.array.size] = old.array[: values[buffer].array.size]
            case program.Assign(variable, value):
                values[variable] = self._size(value)
            case program.Read(variable, view):
                values[variable] = int(values[view.buffer].read(self._size(view.offset)))
            case program.Fail(check, facts):
                raise Fault(check, list(map(self._size, facts)))
            case program.If(condition, body):
                self._block(body if self._size(condition) else [])
            case program.Loop() if statement in self._assembler.entries:
                self._compiled_loop(statement, self._assembler.entries[statement][0])
            case program.Loop():
                loop = replace(statement, count=self._size(statement.count))
                for done in range(loop.count):
                    values[loop.counter] = loop.position(done)
                    self._block(loop.body)
                    if self._size(loop.stop):
                        break
            case _:
                self._work(statement)

    def _work(self, statement):
        target = self._assembler.target
        function, addresses = self._assembler.entries.get(statement) or (work_function(statement, target), {})
        moved = {x: self._values[buffer].moved(self._size(by)) for x, (buffer, by) in addresses.items()}
        interpret(function, (0, 1, 0, 1), self._values | moved, target)

    def _compiled_loop(self, loop, function):
        """In two ranges of steps, so that what one leaves to the next is tested too."""
        count, target = self._size(loop.count), self._assembler.target
        parts, middle = target.threads if function.private else 1, (count + 1) // 2
        for begin, end in [(0, middle), (middle, count)]:
            for part in reversed(range(parts * (begin < end))):
                status = interpret(function, (begin, end, part, parts), self._values, target)
                if status == Status.STOPPED:
                    return
                if status != Status.FINISHED:
                    guard, registers = self._assembler.failures[status]
                    raise Fault(guard.check, [int(self._values[ir.REGISTERS].read(at)) for at in registers])
