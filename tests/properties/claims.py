"""What must hold of every program. A claim takes one, and raises if it does not hold."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
from numpy.random import default_rng

import scanengine as se
from scanengine.passes import pipeline
from scanengine.passes.rewrite import PassTarget
from scanengine.runtime.reference import Interpreter, ReferenceBackend
from tests.properties import script
from tests.properties.agreement import ROUNDING, TRIALS, assert_agree
from tests.properties.plain import Run
from tests.properties.tape import Arithmetic
from tests.work import Cost, counting

_NUDGES = (1e-6, 1e-8, 1e-4)
"""A difference is tried with the next of these if it straddles a kink, or drowns in rounding."""
_OVERHEAD = Cost(work=4, peak_bytes=3)
"""How many times the plain loop's cost a forward pass may take. Each order of derivative doubles it."""


def equals_numpy(program, device, **settings) -> Counter:
    """Values, updates and gradients, at each call. Counts the results by how closely they could be held."""
    loaded, counts = script.load(program), Counter()
    with se.config.change(**settings):
        call = loaded["compile_for"](device)
        for at, (sizes, values) in enumerate(zip(program.calls, loaded["calls"], strict=True)):
            before = {name: array.copy() for name, array in values.items()}
            try:
                counts += _assert_like_the_plain_loop(call(values), program, sizes, before)
                np.testing.assert_equal(values, before, "an argument was written to")
            except Exception as error:
                error.add_note(f"in calls[{at}]")
                raise
    return counts


def _assert_like_the_plain_loop(found, program, sizes, values):
    plain = Run(program, sizes, values)
    error = ROUNDING * float(np.finfo(program.precision).eps)
    rounded = (Run(program, sizes, values, Arithmetic(error, default_rng(n))).results for n in range(TRIALS))
    # Whether a cotangent of 0 meets a NaN depends on which zeros an implementation leaves out.
    first_gradient = len(program.updated) + len(program.outputs) + 1
    free = () if plain.is_finite else range(first_gradient, len(found))
    return assert_agree(found, plain.results, rounded, program.precision, may_differ_in_nan=free)


def numpy_gradients_equal_finite_differences(program):
    """The oracle's own derivatives: those of each order against the cost that they are taken of."""
    program = replace(program, outputs=())
    sizes, values = program.calls[0], script.data(program)[0]
    results, count = Run(program, sizes, values).results, len(program.floats)
    for at in range(len(program.updated), len(results), count + 1):
        gradients = dict(zip(program.floats, results[at + 1 :], strict=False))
        _assert_slopes(lambda values, at=at: Run(program, sizes, values).results[at], values, gradients)


def _assert_slopes(cost, values, gradients):
    """Along one random direction for each input."""
    rng = default_rng(0)
    for name, gradient in gradients.items():
        assert (gradient.dtype, gradient.shape) == (values[name].dtype, values[name].shape)
        direction = rng.normal(size=gradient.shape)
        claimed, slopes = (gradient * direction).sum(), []
        for nudge in _NUDGES:
            up, down = (cost(values | {name: values[name] + h * direction}) for h in (nudge, -nudge))
            slopes.append((up - down) / (2 * nudge))
            if abs(claimed - slopes[-1]) <= 1e-6 * (1 + np.linalg.norm(gradient)) + 1e-15 * abs(up) / nudge:
                break
        else:
            has_no_slope = np.ptp(slopes) > 1e-3 * (1 + abs(slopes[0]))
            assert has_no_slope, f"the gradient for {name} gives the slope {claimed}, but it is {slopes}"


def cost_grows_like_the_plain_loops(program):
    """Ten times the steps S, the rows V or both add a small multiple of what they add to the plain loop.

    A ratio of totals would not do: a step that fills the table also costs just 10 times more at 10 times V.
    """
    [sizes] = program.calls
    with counting() as meter:
        equals_numpy(program, "cpu")
    first, plain_first = meter.cost, _plain_cost(program)
    for grown in ("S", "V", "SV"):
        larger = replace(program, calls=(sizes | {name: 10 * sizes[name] for name in grown},))
        loaded = script.load(larger)
        with counting() as meter:
            loaded["compile_for"]("cpu")(*loaded["calls"])
        added, plain = np.subtract(meter.cost, first), np.subtract(_plain_cost(larger), plain_first)
        for what, ratio, overhead in zip(Cost._fields, added / plain, _OVERHEAD, strict=True):
            message = f"at 10 times {grown}, {what} grows {ratio:.1f} times as much as the plain loop's"
            assert ratio <= overhead * 2**program.order, message


def _plain_cost(program):
    """The plain loop writes in place, reads each argument once, and keeps all it computes for a gradient."""
    [sizes], [values] = program.calls, script.data(program)
    forward = Run(replace(program, order=0), sizes, values)
    arrays = [*values.values(), *forward.results]
    kept = forward.work * np.dtype(program.precision).itemsize if program.order else 0
    return Cost(forward.work + sum(x.size for x in arrays), kept + sum(x.nbytes for x in arrays))


def each_pass_keeps_values(program, product_rows=None):
    """The graph as it is after each pass, interpreted, against the graph before the first."""
    (inputs, token, outputs, *_), arrays, dims = _first_call(program)
    roots = outputs if token is None else (token, *outputs)

    def interpreted(roots):
        interpreter = Interpreter(inputs, roots, len(outputs))
        return lambda values: interpreter.run(list(values.values()), dims).arrays

    as_written, values = interpreted(roots), dict(enumerate(arrays))
    expected = as_written(values)
    for each in pipeline.PIPELINES["fast_run"]:
        before, roots = roots, pipeline.optimise(roots, [each], PassTarget(product_rows))
        try:
            if roots != before:
                nearby = (as_written(_nudged(values, program.precision, n)) for n in range(TRIALS))
                assert_agree(interpreted(roots)(values), expected, nearby, program.precision)
        except AssertionError as error:
            raise AssertionError(f"after the pass `{each.__name__}`: {error}") from None


def _nudged(values, precision, seed):
    """The floats, moved in their last bits."""
    rng, error = default_rng(seed), 2 * ROUNDING * float(np.finfo(precision).eps)
    return {
        name: np.asarray(x * rng.normal(1, error, x.shape), x.dtype) if x.dtype.kind == "f" else x
        for name, x in values.items()
    }


def _first_call(program):
    """What a backend is given to compile for the program's first call, and then to run."""
    loaded = script.load(program)
    with (
        mock.patch.object(
            ReferenceBackend, "compile", autospec=True, side_effect=ReferenceBackend.compile
        ) as a,
        mock.patch.object(Interpreter, "run", autospec=True, side_effect=Interpreter.run) as b,
    ):
        loaded["compile_for"]("reference")(loaded["calls"][0])
    return a.call_args.args[1], *b.call_args.args[1:3]
