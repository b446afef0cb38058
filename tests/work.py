"""Counting the work of a call, so that a test of cost needs no clock.

The function is compiled again for the CPU, with a counter that its lowered program adds to before each
kernel and product. So a loop counts for the steps that it runs, and a branch only when it is taken.
"""

from __future__ import annotations

import copy
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import scanengine as se
from scanengine.cpu import backend
from scanengine.graph.dtypes import INDEX
from scanengine.graph.origin import current_origin
from scanengine.graph.sizes import product
from scanengine.lowering import make_kernel
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.lower import lower_computation
from scanengine.lowering.program import Assign, If, Loop, MatmulCall, Pack, Reserve
from scanengine.lowering.views import Buffer, Role, Variable, of_size
from scanengine.runtime.jit import Jitted


class Cost(NamedTuple):
    work: int
    """The points of every kernel and the multiplications of every product, the preflight's too."""
    peak_bytes: int


def cost_of(f, *args) -> Cost:
    """Call `f`, made by `function` or `jit` for any device, on the CPU. Its updates apply."""
    if isinstance(f, Jitted):
        f, args = f._compiled(args, {})
    with counting() as meter:
        copy.copy(f)(*args)
    return meter.cost


def work_of(f, *args) -> int:
    return cost_of(f, *args).work


@contextmanager
def counting():
    """Functions made inside run on the CPU, and add each call to the ``cost`` of what this yields."""
    with mock.patch("scanengine.runtime.function.backend_for", return_value=_CountingBackend()) as made:
        yield made.return_value


class _CountingBackend(backend.CpuBackend):
    cost = Cost(0, 0)

    def compile(self, computation, settings):
        settings = type(se.config)(vars(settings) | {"threads": 1})  # which would race for the counter
        with mock.patch.object(backend, "lower_computation", _lower_with_counter):
            executable = super().compile(computation, settings)
        run = executable.run

        def run_and_count(*args, **kwargs):
            outcome = run(*args, **kwargs)
            work, peak_bytes = self.cost
            self.cost = Cost(work + int(outcome.arrays.pop()), max(peak_bytes, outcome.peak_bytes))
            return outcome

        executable.run = run_and_count
        return executable


def _lower_with_counter(*args, **kwargs):
    """The program has one more result, the count."""
    program, counter, origin = lower_computation(*args, **kwargs), Variable(), current_origin()
    count = Buffer(INDEX, (), "work", origin, Role.RESULT)
    store = [Reserve(count), make_kernel.copy(of_size(counter.size), count.whole(), origin)]
    body = [Assign(counter, 0), *_counted(program.body, counter), *store]
    return program._replace(body=body, results=[*program.results, count.whole()])


def _counted(statements, counter):
    for statement in statements:
        match statement:
            case If() | Loop():
                statement = replace(statement, body=list(_counted(statement.body, counter)))
            case Kernel():
                yield Assign(counter, counter.size + product(statement.shape))
            case MatmulCall():
                yield Assign(counter, counter.size + statement.work)
            case Pack():
                yield Assign(counter, counter.size + statement.packed.count)
        yield statement
