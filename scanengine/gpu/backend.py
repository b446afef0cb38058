"""Compiling a computation for a GPU."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from scanengine._config import Config
from scanengine._dump import dump, dumping
from scanengine._locks import new_lock
from scanengine.executor.executable import CompiledProgram
from scanengine.gpu.arrays import DeviceArray
from scanengine.gpu.assemble import CudaAssembler
from scanengine.gpu.blas import find_cublas
from scanengine.gpu.compiler import cubin_for
from scanengine.gpu.device import Device, LoadedModule, open_device
from scanengine.gpu.float16 import with_half_operands
from scanengine.gpu.launches import CudaKernel
from scanengine.gpu.memory import memory_of
from scanengine.gpu.mesh import power_of_two
from scanengine.gpu.persistent.costs import MOST_REGISTERS
from scanengine.gpu.schedules import Restriction
from scanengine.gpu.streams import given_stream
from scanengine.graph.node import Array
from scanengine.graph.sizes import Atom, Dim, bounds, leaves
from scanengine.loopir.printer import as_text
from scanengine.lowering.backend import BufferRecord, Computation, Executable, Outcome
from scanengine.lowering.buffer_assignment import assign_buffers
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.lower import lower_computation
from scanengine.lowering.program import Loop, Machine, MatmulCall, Program, flattened
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import PassTarget, Roots
from scanengine.tensor._shared import on_host

_TARGET = PassTarget(product_rows=1 << 62, lanes=1 << 16, rematerialises=True, hoists_reductions=True)
"""A product with fixed weights stays one however few its rows, and batching it over time always pays."""
_RETRIES, _LONGEST_RETRIED = 2, 5000
_REGISTER_GRANULE = 8
_LEAST_CAP = 16
_MOST_PLANS = 8
"""After so many, a call takes the least that holds for it, or else one that holds for any sizes."""


class CudaBackend:
    def __init__(self, name: str) -> None:
        """`name` is ``"cuda"`` or ``"cuda:N"``."""
        self.name = name
        self._device = open_device(int(name.partition(":")[2] or 0))

    def optimise(self, roots: Roots, settings: Config) -> Roots:
        return optimise(roots, PIPELINES[settings.optimizer], _TARGET)

    def compile(self, computation: Computation, settings: Config) -> Executable:
        with dumping(settings.dump_dir, "cuda"):
            machine = Machine(panel_bytes=None, needs_blas_layout=False)
            program = lower_computation(computation, settings, _TARGET, machine)
            if self._device.limits.has_tensor_cores:
                program = with_half_operands(program)
            if not (open_dims := _dims_of_steps(program)):
                return _compiled(program, self._device, settings, {})
        return _BySize(program, self._device, settings, open_dims)

    def resident(self, array: Any) -> DeviceArray:
        if isinstance(array, DeviceArray) and array.ordinal == self._device.ordinal:
            return array
        host, memory = on_host(array), memory_of(self._device)
        with memory.working():
            return memory.view(memory.upload(host), 0, host.shape, host.dtype)


def _dims_of_steps(program: Program) -> list[Atom]:
    """Those that decide how large the kernels of a loop are."""
    loops = (each for each in flattened(program.body) if isinstance(each, Loop))
    work = (each for loop in loops for each in flattened(loop.body) if isinstance(each, Kernel | MatmulCall))
    sizes = (size for each in work for size in each.shape if math.isinf(bounds(size)[1]))
    return [atom for atom in leaves(sizes) if isinstance(atom, Dim)]


class _BySize:
    """A program whose steps have sizes that vary. It is planned for the powers of two above a call's."""

    def __init__(self, program: Program, device: Device, settings: Config, dims: Sequence[Atom]) -> None:
        self._program, self._device, self._settings, self._dims = program, device, settings, dims
        self._plans: dict[tuple[int, ...], _CudaProgram] = {}
        self._compiling = new_lock()

    def for_sizes(self, dims: Mapping[Atom, int]) -> _CudaProgram:
        wanted = tuple(max(power_of_two(dims[each], 1 << 62), _LEAST_CAP) for each in self._dims)
        if (plan := self._plans.get(self._caps_for(wanted))) is not None:
            return plan  # without waiting for a thread that compiles other sizes
        with self._compiling:
            if (caps := self._caps_for(wanted)) not in self._plans:
                with dumping(self._settings.dump_dir, "cuda"):
                    known = dict(zip(self._dims, caps, strict=False))
                    self._plans[caps] = _compiled(self._program, self._device, self._settings, known)
            return self._plans[caps]

    def _caps_for(self, wanted: tuple[int, ...]) -> tuple[int, ...]:
        """Those of the plan that serves `wanted`. No caps stand for any sizes."""
        planned = list(self._plans)  # a copy, since another thread may add one
        if wanted in planned or len(planned) < _MOST_PLANS:
            return wanted
        larger = (each for each in planned if each and all(map(operator.le, wanted, each)))
        return min(larger, key=math.prod, default=())

    def run(self, arrays: list[Any], dims: Mapping[Atom, int]) -> Outcome:
        return self.for_sizes(dims).run(arrays, dims)

    def explain(self, dims: Mapping[Atom, int]) -> str:
        return self.for_sizes(dims).explain(dims)

    def buffers(self, dims: Mapping[Atom, int]) -> list[BufferRecord]:
        return self.for_sizes(dims).buffers(dims)


def _compiled(program: Program, device: Device, settings: Config, caps: Mapping[Atom, int]) -> _CudaProgram:
    """A loop whose compiled kernel spills, or cannot be resident, is planned again."""
    restrictions: dict[Loop, Restriction] = {}
    while (compiled := _CudaProgram(program, device, settings, caps, restrictions)).tighter:
        restrictions = restrictions | compiled.tighter
    return compiled


class _CudaProgram(CompiledProgram):
    def __init__(
        self,
        program: Program,
        device: Device,
        settings: Config,
        caps: Mapping[Atom, int],
        restrictions: Mapping[Loop, Restriction],
    ) -> None:
        self._device, self._restrictions = device, restrictions
        self.tighter: dict[Loop, Restriction] = {}
        """For the loops whose kernels, now that they are compiled, prove too large."""
        slots = assign_buffers(program)
        self._cuda = CudaAssembler(
            slots, device.limits, lambda: find_cublas(device), caps, restrictions, profile=settings.profile
        )
        super().__init__(program, slots, self._cuda)
        if self._cuda.launches:
            dump("loops.txt", lambda: "\n".join(as_text(x.kernel.function) for x in self._cuda.launches))
            dump("kernels.cu", self._cuda.source)
            source, architecture = self._cuda.source(), device.limits.architecture
            self._load(cubin_for(device.compiler, source, architecture, settings.cache_dir))
        with memory_of(device).working():
            self.link(memory_of(device), 1)

    def _load(self, cubin: bytes) -> None:
        self._module = module = LoadedModule(self._device, cubin)
        weakref.finalize(self, module.unload).atexit = False
        for register, name, _, shared_bytes in self._cuda.launches:
            self._cuda.registers[register] = module.function(name, shared_bytes)
        for loop, (register, _, kernel, shared_bytes) in self._cuda.persistent.items():
            function, before = self._cuda.registers[register], self._restrictions.get(loop, Restriction())
            resident = module.resident_blocks(function, kernel.threads, shared_bytes)
            if resident < (needed := max(kernel.resident_blocks, 1)):
                refusal = f"one kernel would need {needed} resident blocks, and {resident} fit"
                self.tighter[loop] = Restriction(refusal=refusal)
            elif (
                before.spills < _RETRIES
                and kernel.length <= _LONGEST_RETRIED
                and self._spills(function, kernel)
            ):
                self.tighter[loop] = Restriction(spills=before.spills + 1)

    def _spills(self, function: int, kernel: CudaKernel) -> bool:
        """A kernel with registers to spare has a stack for another reason, such as a large angle's sine."""
        limits, (registers, stack_bytes) = self._device.limits, self._module.resources(function)
        threads = kernel.threads * kernel.blocks_per_multiprocessor(limits.multiprocessors)
        allowed = min(limits.registers_per_multiprocessor // threads, MOST_REGISTERS)
        return stack_bytes > 0 and registers > allowed - _REGISTER_GRANULE

    def upload(self, array: Array) -> tuple[int, Any]:
        block = memory_of(self._device).upload(array)
        return block.address, block

    def strategy(self, loop: Loop) -> str:
        cuda = self._cuda
        if any(loop in flattened(outer.body) for outer in cuda.persistent):
            return "inside the same kernel"
        plan, reason, _, condition = cuda.choices[loop]
        if plan is None:
            how = (
                "each step's kernels, replayed as a CUDA graph"
                if loop in cuda.replayed
                else "the executor launches each step's kernels"
            )
            return f"launches: {how} [{reason}]"
        register, _, _, shared_bytes = cuda.persistent[loop]
        registers, stack_bytes = self._module.resources(cuda.registers[register])
        memory = f"{registers} registers and {stack_bytes:,} bytes of stack a thread"
        memory += f", {shared_bytes:,} bytes of shared memory a block"
        otherwise = "" if condition == 1 else "; or launches, in a call whose steps are much larger"
        return f"{plan.describe()}; {memory}{otherwise} [{reason}]"

    def run(self, arrays: Sequence[Any], dims: Mapping[Atom, int]) -> Outcome:
        with memory_of(self._device).working():
            return super().run(arrays, dims)

    def given_stream(self) -> int | None:
        return given_stream(self._device.ordinal)
