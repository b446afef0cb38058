"""The executor's instructions for a GPU, and the source of the kernels that they launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from scanengine.gpu import blas
from scanengine.gpu.device import Limits
from scanengine.gpu.kernels import Clock, CudaKernel, cuda_kernel, in_two_stages
from scanengine.gpu.persistent import Control, StepsKernel
from scanengine.gpu.schedules import Choice, Plan, choose
from scanengine.gpu.step import Step
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Size, at_most, floor_divide, minimum
from scanengine.lowering import records
from scanengine.lowering.assemble import Assembler, Failing
from scanengine.lowering.c_source import header
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import (
    Fail,
    Loop,
    Pack,
    Product,
    Reserve,
    Statement,
    is_float_work,
    views_of,
    work_of,
)
from scanengine.lowering.views import Buffer, Variable
from scanengine.ops.leaves import INDEX
from scanengine.perform import MAX_KERNEL_ARGUMENTS, Opcode

_BLOCKS_PER_MULTIPROCESSOR = 32
_WORK_PER_MICROSECOND = 10**6
"""A low guess at any GPU's speed. It only paces the host, so that Ctrl-C never finds a long queue."""
_HEADERS = [("gpu", "prelude.cuh"), ("lowering", "scalar.h"), ("gpu", "block.cuh"), ("gpu", "product.cuh")]


class Launch(NamedTuple):
    register: int
    """The one that is to hold the function's handle."""
    name: str
    kernel: CudaKernel


class CudaAssembler(Assembler):
    def __init__(
        self,
        slots: dict[Buffer, int],
        limits: Limits,
        find_cublas: Callable[[], records.Cublas | None],
        refused: Mapping[Loop, str],
        *,
        profile: bool,
    ) -> None:
        """The buffers that the schedules need are added to `slots`. Loops in `refused` run as launches."""
        super().__init__(slots, profile=profile)
        self.launches: list[Launch] = []
        self.persistent: dict[Loop, Launch] = {}
        self.strategies: dict[Loop, str] = {}
        self._own_slots = slots
        self._limits = limits
        self._find_cublas = find_cublas
        self._refused = refused
        self._names: dict[tuple[str, int], str] = {}

    def source(self) -> str:
        # These bounds fit one block into a multiprocessor's registers. Aiming for more blocks causes spills.
        functions = (
            f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}{text}'
            for (text, threads), name in self._names.items()
        )
        return "\n".join([*(header(*each) for each in _HEADERS), *functions])

    def _reserve(self, buffer: Buffer) -> Buffer:
        self._own_slots[buffer] = max(self._own_slots.values(), default=-1) + 1
        self.statement(Reserve(buffer))
        return buffer

    def _words(self, count: int, origin: Origin) -> Buffer:
        return self._reserve(Buffer(INDEX, (count,), "loop control", origin))

    def _launch(self, kernel: CudaKernel, work: Sequence[Statement]) -> int:
        """The record that launches `kernel`, which does `work`."""
        assert len(kernel.arguments) <= MAX_KERNEL_ARGUMENTS, "the cap on fusion keeps the arguments few"
        blocks = minimum(kernel.blocks, _BLOCKS_PER_MULTIPROCESSOR * self._limits.multiprocessors)
        launch = records.Launch(
            function=0,
            blocks=blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            is_cooperative=kernel.is_cooperative,
            is_float=any(map(is_float_work, work)),
            microseconds=_microseconds(work),
            arguments=list(map(self.register, kernel.arguments)),
        )
        record = self.record(launch)
        name = self._names.setdefault((kernel.text, kernel.threads), f"se_{len(self._names)}")
        self.launches.append(Launch(record + records.place_of(records.Launch, "function"), name, kernel))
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

    def work(self, statement: Kernel | Product | Pack) -> None:
        assert not isinstance(statement, Pack)
        if isinstance(statement, Product) and (call := self._cublas_call(statement)):
            self._either(
                call.condition,
                lambda: self.emit(Opcode.CUBLAS, 0, self.record(call.record)),
                lambda: self._single(statement),
            )
        elif isinstance(statement, Kernel) and (partial := in_two_stages(statement)):
            for buffer in partial.buffers:
                self._reserve(buffer)
            self.emit(Opcode.LAUNCH, 0, self._launch(partial.kernel, [statement]))
            for each in partial.rest:
                self._single(each)
        else:
            self._single(statement)

    def _single(self, work: Kernel | Product) -> None:
        self.emit(Opcode.LAUNCH, 0, self._launch(cuda_kernel(work), [work]))

    def _cublas_call(self, product: Product) -> blas.Call | None:
        return blas.call_for(product, self._find_cublas, _microseconds([product]))

    def loop(self, loop: Loop) -> None:
        refusal = "it is being profiled" if self.profile else self._refused.get(loop)
        plan, reason = Choice(None, refusal) if refusal else choose(loop, self._limits)
        if plan is None:
            self._by_launches(loop)
        else:
            self._either(plan.condition, lambda: self._in_ranges(plan), lambda: self._by_launches(loop))
            self.strategies[loop] = plan.describe()
        self.strategies[loop] += f" [{reason}]"

    def _in_ranges(self, plan: Plan) -> None:
        step, loop = plan.division.step, plan.division.step.loop
        count = max((len(each.facts) for each in step.statements if isinstance(each, Fail)), default=0)
        facts = range(first := self.new_registers(count), first + count)

        def number_of(guard: Fail) -> int:
            self.failures.append(Failing(guard, facts[: len(guard.facts)]))
            return len(self.failures) - 1

        for buffer in plan.buffers:
            self._reserve(buffer)
        reported = [*map(self.register, step.assigned), *facts]
        writer = StepsKernel(plan, number_of, 1 + len(reported) if step.reports else 0)
        words = self._words(writer.control_words, loop.origin).address if writer.control_words else Variable()
        control = Control(Variable(), Variable(), words)
        launch = self._launch(writer.write(control), step.work)
        self.persistent[loop] = self.launches[-1]
        ranges = records.Ranges(
            steps=loop.count,
            range_steps=plan.range_steps,
            launch=launch,
            begin=self.register(control.begin),
            end=self.register(control.end),
            control=words.size,
            control_words=writer.control_words,
            has_report=bool(writer.report_words),
            reported=reported,
        )
        self.emit(Opcode.RANGES, 0, self.record(ranges))

    def _by_launches(self, loop: Loop) -> None:
        if not self._can_replay(loop):
            self.strategies[loop] = "launches: the executor launches each step's kernels"
            super().loop(loop)
            return
        self.strategies[loop] = "launches: each step's kernels, replayed as a CUDA graph"
        clock = Clock(loop, self._words(1, loop.origin), Variable())
        work = [each for each in loop.body if isinstance(each, Kernel | Product)]
        launches = [self._launch(cuda_kernel(each, clock), [each]) for each in work]
        replay = records.Replay(loop.count, clock.memory.address.size, self.register(clock.lag), launches)
        self.emit(Opcode.REPLAY, 0, self.record(replay))

    def _can_replay(self, loop: Loop) -> bool:
        """Whether every step launches the same grids, none so large that it is better made otherwise."""
        step = Step(loop)

        def is_plain(each: Statement) -> bool:
            if isinstance(each, Kernel):
                return step.is_fixed(each.shape) and not (
                    at_most(blas.LARGE, each.work) and in_two_stages(each)
                )
            if isinstance(each, Product):
                is_fixed = all(step.is_fixed(view.shape) for view in views_of(each))
                return is_fixed and not (at_most(16 * blas.LARGE, each.work) and self._cublas_call(each))
            return False

        return not self.profile and loop.stop == 0 and all(map(is_plain, loop.body))


def _microseconds(work: Sequence[Statement]) -> Size:
    return floor_divide(work_of(work), _WORK_PER_MICROSECOND)
