"""Compiling a computation for the CPU."""

from __future__ import annotations

from typing import Any

from scanengine._config import Config
from scanengine.cpu.assemble import CpuAssembler
from scanengine.cpu.compiler import Compiler, find_compiler
from scanengine.cpu.libraries import build
from scanengine.cpu.sharing import ROWS_OF_A_TILE
from scanengine.cpu.threads import available_cores
from scanengine.graph.node import Array
from scanengine.lowering.backend import Computation
from scanengine.lowering.executable import CompiledProgram
from scanengine.lowering.lower import lower_computation
from scanengine.lowering.program import Loop, Machine, Program
from scanengine.lowering.slots import plan_slots
from scanengine.passes.rewrite import Target
from scanengine.perform import Memory
from scanengine.tensor._shared import on_host


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self._compiler = find_compiler()

    def compile(self, computation: Computation, settings: Config) -> CompiledProgram:
        machine = Machine(panel_bytes=2 * self._compiler.vector_bytes, needs_blas_layout=True)
        program = lower_computation(computation, settings, Target(product_rows=2 * ROWS_OF_A_TILE), machine)
        compiler = self._compiler if settings.optimizer == "fast_run" else self._compiler.hurried()
        return _CpuProgram(program, compiler, settings)

    def resident(self, array: Any) -> Array:
        return on_host(array)


class _CpuProgram(CompiledProgram):
    def __init__(self, program: Program, compiler: Compiler, settings: Config) -> None:
        slots, threads = plan_slots(program), settings.threads or available_cores()
        self._cpu = assembler = CpuAssembler(slots, threads, compiler.vector_bytes, profile=settings.profile)
        super().__init__(program, slots, assembler)
        self._code = build(assembler.module.functions, compiler, settings.cache_dir)
        for register, address in self._code.addresses.items():
            assembler.registers[register] = address
        self.link(Memory(), threads)

    def upload(self, array: Array) -> tuple[int, Any]:
        return array.ctypes.data, array

    def strategy(self, loop: Loop) -> str:
        if reason := self._cpu.why_not_compiled(loop):
            return f"the executor calls each step's kernels, because {reason}"
        if self._cpu.divides_rows(loop):
            return "one compiled step function; each thread takes its own rows through every step"
        return "one compiled step function; threads share any large kernel or product"
