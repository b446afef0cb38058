from unittest import mock

import numpy as np
import pytest

from scanengine.loopir import ir, pipeline
from scanengine.loopir.builder import call, number
from scanengine.loopir.verify import InvalidLoops, verify
from scanengine.lowering.views import Variable
from scanengine.passes.verify import SWITCH
from tests.loopir.handmade import FLOAT, TARGET, buffer, entry, loop

A, HALVES, N = buffer(4), buffer(4, dtype="float16"), Variable().size
X, ONE, SINGLE = ir.Var(FLOAT), number(1, FLOAT), number(1, np.dtype("float32"))
ADD_ONE = ir.Set(X, call("add", X, ONE))


def subroutine(*body):
    return ir.Function(ir.Convention.SUBROUTINE, (), body)


BROKEN = [
    ("declared twice", [ir.Let(X, ONE), ir.Let(X, ONE)]),
    ("never declared", [ir.Store(A, 0, X)]),
    ("not in scope", [ir.Store(A, 0, X), ir.Let(X, ONE)]),
    ("not in scope", [ir.If(N, (ir.Let(X, ONE),)), ir.Store(A, 0, X)]),
    ("a variable is given a float32", [ir.Let(X, SINGLE)]),
    ("a float32 is stored among float64", [ir.Store(A, 0, SINGLE)]),
    ("no known size", [ir.Alloc(buffer(N))]),
    ("share a variable", [ir.Let(X, ONE), loop(4, lambda _: [ADD_ONE], is_vector=True)]),
    ("may exit", [ir.Parallel(ir.Var(), ir.Var(), (ir.Exit(0),), 1, ir.Grain(1, 2))]),
    ("wrong number of arguments", [ir.Call(subroutine(ir.Store(A, 0, ONE)), ())]),
    ("stored among", [ir.Call(subroutine(ir.Store(A, 0, SINGLE)), (ir.Address(A, 0),))]),
    ("no function sine", [ir.Let(X, ir.Apply("sine", FLOAT, (ONE,)))]),
    ("operands of where", [ir.Let(X, call("where", ONE, ONE, ONE))]),
    ("differ in dtype", [ir.Let(X, call("add", SINGLE, ONE))]),
    ("of 1 lanes is given 4", [ir.Let(X, ir.Load(A, 0, 4))]),
    ("exp cannot take these vectors", [ir.Store(A, 0, call("exp", ir.Load(A, 0, 4)))]),
    ("add cannot take these vectors", [ir.Store(A, 0, call("add", ir.Load(A, 0, 2), ir.Load(A, 0, 4)))]),
    ("are only for storage", [ir.Store(HALVES, 0, call("negative", ir.Load(HALVES, 0)))]),
]


@pytest.mark.parametrize(("message", "body"), BROKEN, ids=[message for message, _ in BROKEN])
def test_a_broken_rule_is_named(message, body):
    with pytest.raises(InvalidLoops, match=message):
        verify(entry(*body), "in a test")


def test_the_pass_that_broke_a_rule_is_named(monkeypatch):
    def keep(function, target):
        return function

    def forget_reductions(function, target):
        return entry(ir.Let(X, ONE), loop(4, lambda _: [ADD_ONE], is_vector=True))

    summing = loop(4, lambda _: [ADD_ONE], is_vector=True, reductions=(ir.Reduction("sum", X),))
    monkeypatch.setenv(SWITCH, "1")
    with (
        mock.patch.object(pipeline, "PASSES", [keep, forget_reductions]),
        pytest.raises(InvalidLoops, match="after the pass `forget_reductions`"),
    ):
        pipeline.optimise(entry(ir.Let(X, ONE), summing), TARGET)
