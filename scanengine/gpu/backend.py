"""Compiling a computation for a GPU."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from scanengine._config import Config
from scanengine._dump import dump, dumping
from scanengine.gpu.arrays import DeviceArray
from scanengine.gpu.assemble import CudaAssembler
from scanengine.gpu.blas import find_cublas
from scanengine.gpu.compiler import cubin_for
from scanengine.gpu.device import Device, LoadedModule, open_device
from scanengine.gpu.halves import narrow_operands
from scanengine.gpu.memory import memory_of
from scanengine.gpu.streams import given_stream
from scanengine.graph.node import Array
from scanengine.graph.sizes import Atom, bounds
from scanengine.lowering.backend import Computation, Outcome
from scanengine.lowering.executable import CompiledProgram
from scanengine.lowering.lower import lower_computation
from scanengine.lowering.program import Loop, Machine, Program
from scanengine.lowering.slots import plan_slots
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import Roots, Target
from scanengine.tensor._shared import on_host

_TARGET = Target(product_rows=1 << 62, lanes=1 << 16)
"""A product with fixed weights stays one however few its rows, and batching it over time always pays."""


class CudaBackend:
    def __init__(self, name: str) -> None:
        """`name` is ``"cuda"`` or ``"cuda:N"``."""
        self.name = name
        self._device = open_device(int(name.partition(":")[2] or 0))

    def optimise(self, roots: Roots, settings: Config) -> Roots:
        return optimise(roots, PIPELINES[settings.optimizer], _TARGET)

    def compile(self, computation: Computation, settings: Config) -> CompiledProgram:
        with dumping(settings.dump_dir, "cuda"):
            machine = Machine(panel_bytes=None, needs_blas_layout=False)
            program = lower_computation(computation, settings, _TARGET, machine)
            if self._device.limits.has_tensor_cores:
                narrow_operands(program)
            compiled = _CudaProgram(program, self._device, settings, {})
            return (
                _CudaProgram(program, self._device, settings, compiled.misfits)
                if compiled.misfits
                else compiled
            )

    def resident(self, array: Any) -> DeviceArray:
        if isinstance(array, DeviceArray) and array.ordinal == self._device.ordinal:
            return array
        host, memory = on_host(array), memory_of(self._device)
        with memory.working():
            return memory.view(memory.upload(host), 0, host.shape, host.dtype)


class _CudaProgram(CompiledProgram):
    def __init__(
        self, program: Program, device: Device, settings: Config, refused: Mapping[Loop, str]
    ) -> None:
        self._device = device
        self.misfits: dict[Loop, str] = {}
        """The loops whose kernels, now that they are compiled, prove too large for the device."""
        slots = plan_slots(program)
        self._cuda = CudaAssembler(
            slots, device.limits, lambda: find_cublas(device), refused, profile=settings.profile
        )
        super().__init__(program, slots, self._cuda)
        if self._cuda.launches:
            dump("kernels.cu", self._cuda.source)
            source, architecture = self._cuda.source(), device.limits.architecture
            self._load(cubin_for(device.compiler, source, architecture, settings.cache_dir))
        with memory_of(device).working():
            self.link(memory_of(device), 1)

    def _load(self, cubin: bytes) -> None:
        module = LoadedModule(self._device, cubin)
        weakref.finalize(self, module.unload).atexit = False
        for register, name, kernel in self._cuda.launches:
            self._cuda.registers[register] = module.function(name, kernel.shared_bytes)
        for loop, (register, _, kernel) in self._cuda.persistent.items():
            resident = module.resident_blocks(
                self._cuda.registers[register], kernel.threads, kernel.shared_bytes
            )
            needed = bounds(kernel.blocks)[1] if kernel.is_cooperative else 1
            if resident < needed:
                self.misfits[loop] = f"one kernel would need {needed} resident blocks, and {resident} fit"

    def upload(self, array: Array) -> tuple[int, Any]:
        block = memory_of(self._device).upload(array)
        return block.address, block

    def strategy(self, loop: Loop) -> str:
        return self._cuda.strategies[loop]

    def run(self, arrays: Sequence[Any], dims: Mapping[Atom, int]) -> Outcome:
        with memory_of(self._device).working():
            return super().run(arrays, dims)

    def given_stream(self) -> int | None:
        return given_stream(self._device.ordinal)
