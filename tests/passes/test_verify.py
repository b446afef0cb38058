"""Each test plants a broken pass, which the verifier must name."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.dtypes import BOOL, INDEX
from scanengine.graph.node import Op, Scope, apply
from scanengine.graph.rebuild import rebuild
from scanengine.ops.annotations import alias
from scanengine.ops.catalogue import all_ops
from scanengine.ops.control import Cond
from scanengine.ops.elementwise import Elementwise, add, cast
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import constant, iota, new_input, parameter
from scanengine.ops.movement import Assume, Broadcast, Reshape, Transpose, broadcast, reshape
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce, reduce
from scanengine.ops.scan import Scan, Stack
from scanengine.ops.slices import Concat, SetSlice, Slice, take_rows
from scanengine.passes import pipeline, verify
from scanengine.passes.verify import InvalidGraph

F64 = np.dtype("float64")


def ones(*shape, dtype=F64):
    return constant(np.ones(shape, dtype))


def run_with(planted, monkeypatch):
    monkeypatch.setenv(verify.SWITCH, "1")
    monkeypatch.setitem(pipeline.PIPELINES, "fast_run", (planted, *pipeline.PIPELINES["fast_run"]))
    x = T.tensor("x", shape=("T", 3), dtype="float64")
    se.function([x], se.scan(lambda x_t, h: T.tanh(h + x_t), [x], [x[0]])[0])(np.ones((2, 3)))


def assert_caught(rule, problem, monkeypatch):
    def planted(roots, target):
        return rebuild(roots, rule)

    with pytest.raises(InvalidGraph, match=f"after the pass `planted`: .*{problem}"):
        run_with(planted, monkeypatch)


def out_of_order(x):
    result = add(x, x)
    result.node.serial = x.node.serial
    return result


class Unknown(Op):
    def infer(self, sizes, x):
        return x.type


BROKEN_NODES = {
    "an operand is float32, not float64": lambda x: add(x, ones(3, dtype="float32")),
    "the result is float64, not bool": lambda x: apply(Elementwise("less", F64), [x, x]),
    "the condition is float64": lambda x: apply(Elementwise("where", F64), [x, x, x]),
    "2 inputs and 0 sizes, not 1": lambda x: apply(Elementwise("exp", F64), [x, x]),
    r"shape \[4\], not \[3\]": lambda x: add(x, ones(4)),
    r"operand has the shape \[2\]": lambda x: apply(Assume(), [ones(2)], [3]),
    "does not fill": lambda x: apply(Reshape(), [ones(2, 2)], [3]),
    "no permutation": lambda x: apply(Transpose((0,)), [ones(3, 1)]),
    r"shape \[2\], not \[1\]": lambda x: apply(Broadcast(), [ones(2)], [3, 1]),
    "leave an axis of 3": lambda x: apply(Slice(), [x], [1, 3, 1]),
    "the part has the shape": lambda x: apply(SetSlice(False), [x, ones(2)], [0, 1, 1]),
    "a part is int64": lambda x: apply(Concat(0), [ones(1), ones(2, dtype=INDEX)]),
    "an index is int32": lambda x: apply(Gather(0), [x, ones(3, dtype="int32")]),
    "the part has rank 0": lambda x: apply(Scatter(0, True), [x, ones(), iota(2)]),
    "second operand has the shape": lambda x: reshape(apply(MatMul(), [ones(1, 2), ones(3, 3)]), [3]),
    "not distinct axes": lambda x: apply(Reduce("sum", (1,)), [x]),
    "only for storage": lambda x: add(x, cast(apply(Reduce("sum", (0,)), [ones(2, dtype="f2")]), F64)),
    "the condition has rank 1": lambda x: apply(Cond(), [ones(1, dtype=BOOL), x, x], [3]),
    "an annotation is left": alias,
    "topological": out_of_order,
    "is a new input": lambda x: add(x, new_input(F64, (3,))),
    "has no rule": lambda x: apply(Unknown(), [x]),
}


@pytest.mark.parametrize("problem", BROKEN_NODES)
def test_a_broken_node_is_blamed_on_its_pass(problem, monkeypatch):
    def rule(node):  # the initial state
        return BROKEN_NODES[problem](node.outputs[0]) if isinstance(node.op, Gather) else None

    assert_caught(rule, problem, monkeypatch)


def with_next(loop, change):
    [carry] = loop.carries
    return replace(loop, carries=(carry._replace(next=change(carry.next)),))


def varying(loop):
    return broadcast(ones(), [loop.step.as_size()])


BROKEN_LOOPS = {
    "next value of a carry is float32": lambda loop: with_next(loop, lambda h: cast(h, np.dtype("float32"))),
    "next value of a carry has the shape": lambda loop: with_next(loop, lambda h: reduce("sum", h, [0])),
    "varies by step": lambda loop: with_next(loop, lambda h: varying(loop)),
    "known only inside a loop": lambda loop: replace(loop, stacks=(*loop.stacks, Stack(varying(loop)))),
    "a parameter that it does not have": lambda loop: replace(loop, sequences=()),
    "listed twice": lambda loop: replace(loop, sequences=loop.sequences * 2),
    "depends on its own steps": lambda loop: replace(
        loop, carries=(loop.carries[0]._replace(initial=loop.sequences[0].row),)
    ),
    "older than that of a loop around it": lambda loop: with_next(
        loop, lambda h: add(h, parameter(Scope(), F64, (3,)))
    ),
    "a sequence has the shape": lambda loop: replace(loop, length=loop.length + 1),
    "a reversed loop has a stop": lambda loop: replace(loop, reverse=True, stop=ones(dtype=BOOL)),
}


@pytest.mark.parametrize("problem", BROKEN_LOOPS)
def test_a_broken_loop_is_blamed_on_its_pass(problem, monkeypatch):
    def rule(node):
        if isinstance(node.op, Scan):
            return BROKEN_LOOPS[problem](node.op).run().flat()[: len(node.outputs)]

    assert_caught(rule, problem, monkeypatch)


BROKEN_ROOTS = {
    "root 0 is float32": lambda x: [cast(x, np.dtype("float32"))],
    "root 0 has the shape": lambda x: [take_rows(x, 1, x.shape[0] - 1)],
    "1 roots have become 2": lambda x: [x, x],
    "escaped its loop": lambda x: [broadcast(x.op.carries[0].next, x.shape)],
}


@pytest.mark.parametrize("problem", BROKEN_ROOTS)
def test_a_pass_must_keep_its_roots(problem, monkeypatch):
    def planted(roots, target):
        return tuple(BROKEN_ROOTS[problem](*roots))

    with pytest.raises(InvalidGraph, match=f"after the pass `planted`: .*{problem}"):
        run_with(planted, monkeypatch)


def test_the_graph_as_written_is_verified_only_with_the_switch_on(monkeypatch):
    broken = T.TensorVariable(add(ones(3), ones(4)))
    monkeypatch.setenv(verify.SWITCH, "1")
    with pytest.raises(InvalidGraph, match=r"as written: add at test_verify.py:\d+"):
        se.function([], broken)
    monkeypatch.delenv(verify.SWITCH)
    se.function([], broken)


def test_every_op_has_a_rule():
    assert [kind for kind in all_ops() if kind.problems is Op.problems] == []


@pytest.mark.skipif(os.environ.get(verify.SWITCH) == "0", reason="the verifier was turned off")
def test_it_is_on_in_the_tests_and_their_subprocesses():
    script = "from scanengine.passes.verify import is_verifying; assert is_verifying()"
    subprocess.run([sys.executable, "-c", script], check=True)
