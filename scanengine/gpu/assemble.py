"""The executor's instructions for a GPU, and the source of the kernels that they launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from scanengine.executor import records
from scanengine.executor.assemble import Assembler, Failing
from scanengine.gpu import blas
from scanengine.gpu.device import Limits
from scanengine.gpu.launches import Clock, CudaKernel, cuda_kernel, in_two_stages, needs_two_stages
from scanengine.gpu.persistent.plan import Plan
from scanengine.gpu.printer import as_cuda
from scanengine.gpu.schedules import Choice, Restriction, choose
from scanengine.graph.dtypes import INDEX
from scanengine.graph.sizes import Atom, Size, at_most, floor_divide, leaves
from scanengine.loopir.verify import verify
from scanengine.lowering.c_source import header
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import (
    Assign,
    Loop,
    MatmulCall,
    Pack,
    Reserve,
    Statement,
    flattened,
    is_float_work,
    views_of,
    work_of,
)
from scanengine.lowering.views import Buffer, Variable
from scanengine.passes.verify import is_verifying
from scanengine.perform import MAX_KERNEL_ARGUMENTS, Opcode

_WORK_PER_MICROSECOND = 10**6
"""A low guess at any GPU's speed. It only paces the host, so that Ctrl-C never finds a long queue."""
_HEADERS = [
    ("gpu", "prelude.cuh"),
    ("lowering", "sizes.h"),
    ("lowering", "scalar.h"),
    *(("gpu", f"{x}.cuh") for x in ("sync", "product", "resident")),
]


class LaunchedKernel(NamedTuple):
    register: int
    """The one that is to hold the function's handle."""
    name: str
    kernel: CudaKernel
    shared_bytes: int


class CudaAssembler(Assembler):
    def __init__(
        self,
        slots: dict[Buffer, int],
        limits: Limits,
        find_cublas: Callable[[], records.Cublas | None],
        caps: Mapping[Atom, int],
        restrictions: Mapping[Loop, Restriction],
        *,
        profile: bool,
    ) -> None:
        """The buffers that the schedules need are added to `slots`."""
        super().__init__(slots, profile=profile)
        self.launches: list[LaunchedKernel] = []
        self.choices: dict[Loop, Choice] = {}
        self.persistent: dict[Loop, LaunchedKernel] = {}
        self.replayed: set[Loop] = set()
        self._own_slots = slots
        self._limits = limits
        self._find_cublas = find_cublas
        self._caps, self._restrictions = caps, restrictions
        self._names: dict[tuple[str, str], str] = {}

    def source(self) -> str:
        functions = (
            f'extern "C" __global__ void __launch_bounds__({bounds}) {name}{text}'
            for (text, bounds), name in self._names.items()
        )
        return "\n".join([*(header(*each) for each in _HEADERS), *functions])

    def _reserve(self, buffer: Buffer) -> Buffer:
        self._own_slots[buffer] = max(self._own_slots.values(), default=-1) + 1
        self.statement(Reserve(buffer))
        return buffer

    def _launch(self, kernel: CudaKernel, work: Sequence[Statement]) -> int:
        """The record that launches `kernel`, which does `work`."""
        if is_verifying():
            verify(kernel.function, "for CUDA")
        text, arguments, shared_bytes = as_cuda(kernel.function)
        assert len(arguments) <= MAX_KERNEL_ARGUMENTS, "the cap on fusion keeps the arguments few"
        launch = records.Launch(
            function=0,
            blocks=kernel.blocks,
            threads=kernel.threads,
            shared_bytes=shared_bytes,
            is_cooperative=kernel.resident_blocks > 0,
            is_float=any(map(is_float_work, flattened(work))),
            microseconds=_microseconds(work),
            arguments=list(map(self.register, arguments)),
        )
        record = self.record(launch)
        bounds = f"{kernel.threads}, {kernel.blocks_per_multiprocessor(self._limits.multiprocessors)}"
        name = self._names.setdefault((text, bounds), f"se_{len(self._names)}")
        self.launches.append(
            LaunchedKernel(record + records.place_of(records.Launch, "function"), name, kernel, shared_bytes)
        )
        return record

    def _either(self, condition: Size, first: Callable[[], object], second: Callable[[], object]) -> None:
        """Emit what `first` does where `condition` holds, and otherwise what `second` does."""
        if isinstance(condition, int):
            (first if condition else second)()
            return
        for emit, holds in ((first, condition), (second, 1 - condition)):
            self._computed = {}  # what a branch computes is not there after it
            with self._only_if(self.size(holds)):
                emit()
        self._computed = {}

    def work(self, statement: Kernel | MatmulCall | Pack) -> None:
        assert not isinstance(statement, Pack)
        if isinstance(statement, MatmulCall) and (call := self._cublas_call(statement)):
            self._either(
                call.condition,
                lambda: self.emit(Opcode.CUBLAS, 0, self.record(call.record)),
                lambda: self._single(statement),
            )
        elif isinstance(statement, Kernel) and needs_two_stages(statement):
            first, buffers, rest = in_two_stages(statement)
            for buffer in buffers:
                self._reserve(buffer)
            self.emit(Opcode.LAUNCH, 0, self._launch(first, [statement]))
            for each in rest:
                self._single(each)
        else:
            self._single(statement)

    def _single(self, work: Kernel | MatmulCall) -> None:
        self.emit(Opcode.LAUNCH, 0, self._launch(cuda_kernel(work), [work]))

    def _cublas_call(self, product: MatmulCall) -> blas.BlasCall | None:
        return blas.call_for(product, self._find_cublas, _microseconds([product]))

    def loop(self, loop: Loop) -> None:
        unrestricted = Restriction(refusal="it is being profiled" if self.profile else None)
        restriction = self._restrictions.get(loop, unrestricted)
        choice = self.choices[loop] = choose(loop, self._limits, self._caps, len(self.failures), restriction)
        if (plan := choice.plan) is None:
            self._by_launches(loop)
        else:
            in_ranges = partial(self._in_ranges, loop, plan, choice.range_steps)
            self._either(choice.condition, in_ranges, lambda: self._by_launches(loop))

    def _in_ranges(self, loop: Loop, plan: Plan, range_steps: Size) -> None:
        report, words = plan.report, plan.control.count
        assert isinstance(words, int)
        facts = range(first := self.new_registers(report.facts), first + report.facts)
        self.failures += [Failing(guard, facts[: len(guard.facts)]) for guard in report.guards]
        for buffer in (*plan.reserved, *[plan.control] * (words != 0)):
            self._reserve(buffer)
        self.statements([*plan.before, Assign(plan.range.most_steps, range_steps)])
        launch = self._launch(plan.kernel, loop.body)
        self.persistent[loop] = self.launches[-1]
        ranges = records.Ranges(
            steps=loop.count,
            range_steps=plan.range.most_steps.size,
            launch=launch,
            begin=self.register(plan.range.begin),
            end=self.register(plan.range.end),
            control=plan.control.address.size,
            control_words=words,
            has_report=report.words > 0,
            reported=[*map(self.register, report.variables), *facts],
        )
        self.emit(Opcode.RANGES, 0, self.record(ranges))
        self.statements(plan.after)

    def _by_launches(self, loop: Loop) -> None:
        if not self._can_replay(loop):
            super().loop(loop)
            return
        self.replayed.add(loop)
        clock = Clock(loop, self._reserve(Buffer(INDEX, (1,), "loop control", loop.origin)), Variable())
        work = [each for each in loop.body if isinstance(each, Kernel | MatmulCall)]
        launches = [self._launch(clock.told_to(cuda_kernel(each)), [each]) for each in work]
        replay = records.Replay(loop.count, clock.memory.address.size, self.register(clock.lag), launches)
        self.emit(Opcode.REPLAY, 0, self.record(replay))

    def _can_replay(self, loop: Loop) -> bool:
        """Whether every step launches the same grids, none so large that it is better made otherwise."""

        def is_plain(each: Statement) -> bool:
            if isinstance(each, Kernel):
                is_large = at_most(blas.LARGE, each.work) and needs_two_stages(each)
                return loop.counter not in leaves(each.shape) and not is_large
            if isinstance(each, MatmulCall):
                is_fixed = all(loop.counter not in leaves(view.shape) for view in views_of(each))
                return is_fixed and not (at_most(16 * blas.LARGE, each.work) and self._cublas_call(each))
            return False

        return not self.profile and loop.stop == 0 and all(map(is_plain, loop.body))


def _microseconds(work: Sequence[Statement]) -> Size:
    return floor_divide(work_of(work), _WORK_PER_MICROSECOND)
