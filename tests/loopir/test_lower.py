"""From a user's function to functions of the loop IR."""

from unittest import mock

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.cpu.compiler import Compiler
from scanengine.loopir import ir
from scanengine.loopir.printer import as_text
from tests.loopir.handmade import entry, every
from tests.loopir.interpreted import interpreting


def test_a_loop_with_an_inner_loop_and_a_branch_is_one_function():
    def model(xs, ys):
        def outer(h, x):
            h = se.recur(lambda h, y: (T.sin(h + y), None), h, ys)[0]
            return se.ifelse(h > x, T.cos(h), h), None

        return se.recur(outer, xs[0], xs)[0]

    xs, ys = np.linspace(-1, 2, 20), np.linspace(0, 1, 30)
    wanted = se.jit(model, device="reference")(xs, ys)
    with interpreting() as entries:
        np.testing.assert_allclose(se.jit(model)(xs, ys), wanted)
    [function] = [each for each in entries if "sin(" in as_text(each) or "cos(" in as_text(each)]
    [steps] = [each for each in every(ir.For, function) if each.start == function.given[0].size]
    step = entry(*steps.body)
    assert any("sin(" in as_text(entry(each)) for each in every(ir.For, step))
    assert any("cos(" in as_text(entry(each)) for each in every(ir.If, step))


def test_an_elementwise_kernel_is_one_vector_loop():
    with interpreting() as entries:
        found = se.jit(lambda x: T.exp(x) * x)(np.ones((8, 32)))
    [function] = entries
    assert [(each.start, each.stop, each.is_vector) for each in every(ir.For, function)] == [(0, 256, True)]
    np.testing.assert_allclose(found, np.e)


def test_equal_kernels_and_equal_loops_are_compiled_once():
    def compiled_for(blocks):
        def model(xs, weights):
            for w in weights:
                xs = se.recur(lambda h, x: (T.tanh(h + x),) * 2, T.zeros(64, "float64"), xs)[1]
                xs = T.sin(xs @ w)
            return xs

        arguments = np.ones((9, 64)), [np.eye(64) * (1 + at) for at in range(blocks)]
        with mock.patch.object(Compiler, "load", autospec=True, side_effect=Compiler.load) as load:
            found = se.jit(model)(*arguments)
        np.testing.assert_allclose(found, se.jit(model, device="reference")(*arguments))
        return [call.args[1] for call in load.call_args_list]

    assert compiled_for(6) == compiled_for(2) != []
