"""Compiling a computation for the CPU."""

from __future__ import annotations

from typing import Any

from scanengine._config import Config
from scanengine._dump import dumping
from scanengine.cpu.assemble import CpuAssembler
from scanengine.cpu.compiler import Compiler, find_compiler
from scanengine.cpu.libraries import build
from scanengine.cpu.threads import available_cores
from scanengine.executor.executable import CompiledProgram
from scanengine.graph.node import Array
from scanengine.loopir import partition
from scanengine.loopir.tiles import tiling_of
from scanengine.lowering.backend import Computation
from scanengine.lowering.buffer_assignment import assign_buffers
from scanengine.lowering.lower import lower_computation
from scanengine.lowering.program import Loop, Machine, Program
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import PassTarget, Roots
from scanengine.perform import MAX_PARTS, Memory
from scanengine.tensor._shared import on_host

_TARGET = PassTarget(product_rows=2 * partition.MATMUL_TILE_ROWS, rematerialises=True)


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self._compiler = find_compiler()

    def optimise(self, roots: Roots, settings: Config) -> Roots:
        return optimise(roots, PIPELINES[settings.optimizer], _TARGET)

    def compile(self, computation: Computation, settings: Config) -> CompiledProgram:
        machine = Machine(
            panel_bytes=2 * self._compiler.vector_bytes, needs_blas_layout=True, has_vector_lookups=False
        )
        compiler = self._compiler if settings.optimizer == "fast_run" else self._compiler.hurried()
        with dumping(settings.dump_dir, "cpu"):
            return _CpuProgram(lower_computation(computation, settings, _TARGET, machine), compiler, settings)

    def resident(self, array: Any) -> Array:
        return on_host(array)


class _CpuProgram(CompiledProgram):
    def __init__(self, program: Program, compiler: Compiler, settings: Config) -> None:
        slots, threads = assign_buffers(program), settings.threads or available_cores()
        target = partition.Target(compiler.vector_bytes, threads, max(threads, MAX_PARTS))
        self._cpu = assembler = CpuAssembler(slots, target, profile=settings.profile)
        super().__init__(program, slots, assembler)
        self._code = build(assembler.callees, compiler, settings.cache_dir)
        for callee, address in self._code.addresses.items():
            assembler.registers[assembler.register(assembler.callees[callee])] = address
        self.link(Memory(), threads)

    def upload(self, array: Array) -> tuple[int, Any]:
        return array.ctypes.data, array

    def strategy(self, loop: Loop) -> str:
        if reason := self._cpu.why_not_compiled(loop):
            return f"the executor calls each step's kernels, because {reason}"
        if tiling_of(loop, self._cpu.target):
            return "one compiled step function; each thread takes its own rows through every step"
        return "one compiled step function; threads share any large kernel or product"
