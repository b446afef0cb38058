"""The properties are worth running only if they can fail, and the generator only if it reaches everything."""

import math
import random
import re
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

import scanengine.tensor as T
from scanengine.graph.sizes import floor_divide, less, minimum, select
from scanengine.loopir import nests
from scanengine.lowering import products
from scanengine.ops.product import matmul
from scanengine.ops.slices import flip
from scanengine.passes import sums
from tests.properties import claims, script, tables
from tests.properties.program import Loop
from tests.properties.shrinking import verify
from tests.properties.strategies import write_program


def seeded_programs(count, **options):
    return (write_program(random.Random(seed), **options) for seed in range(count))


def first_failure(claim, programs):
    for program in programs:
        try:
            claim(program)
        except AssertionError as error:
            return program, error
    pytest.fail("no program showed the planted bug")


def test_a_pass_that_pairs_the_wrong_steps_is_caught_and_named(monkeypatch):
    monkeypatch.setattr(sums, "_over_all_steps", lambda a, g: matmul(a, flip(g, [0])))
    programs = seeded_programs(400, orders=[1], work=2000, effort=30)
    with_products = (p for p in programs if re.search(r"h\d+ @ x\d+", script.source(p)))
    program, error = first_failure(claims.each_pass_keeps_values, with_products)
    assert "after the pass `sum_after_loops`" in str(error)
    monkeypatch.undo()
    claims.each_pass_keeps_values(program)


def drop_the_vector_tail(monkeypatch):
    write = nests._Nest.emit

    def write_without_tail(loops):
        for axis in loops.parallel[-1:]:
            low, high = loops.ranges[axis]
            loops.ranges[axis] = low, select(less(8, high), floor_divide(high, 8) * 8, high)
        write(loops)

    monkeypatch.setattr(nests._Nest, "emit", write_without_tail)


def leave_a_gap_between_threads(monkeypatch):
    divide = nests._Nest._split_axis

    def divide_with_gap(loops, axis, part, parts):
        divide(loops, axis, part, parts)
        low, high = loops.ranges[axis]
        loops.ranges[axis] = low + minimum(part, 1), high

    monkeypatch.setattr(nests._Nest, "_split_axis", divide_with_gap)


def pack_the_first_row_throughout(monkeypatch):
    pack = products.Pack

    def pack_one_row(matrix, *rest):
        return pack(replace(matrix, strides=(0, matrix.strides[1])), *rest)

    monkeypatch.setattr(products, "Pack", pack_one_row)


def stop_after_the_first_tile(monkeypatch):
    blocks = nests._Nest._in_blocks

    @contextmanager
    def first_block(loops, axis, size):
        low, high = loops.ranges[axis]
        loops.ranges[axis] = low, minimum(low + size, high)
        with blocks(loops, axis, size):
            yield

    monkeypatch.setattr(nests._Nest, "_in_blocks", first_block)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "having"),
    [
        (drop_the_vector_tail, []),
        (leave_a_gap_between_threads, ["large kernel"]),
        (pack_the_first_row_throughout, ["large product in a step"]),
        (stop_after_the_first_tile, ["large kernel"]),
    ],
)
def test_a_fault_in_generated_code_is_caught(monkeypatch, plant, having):
    claim = partial(claims.equals_numpy, device="cpu", threads=2)
    programs = seeded_programs(200, orders=[0], effort=30, having=having)
    # An index that is not written could leave its array.
    without_indices = (p for p in programs if not re.search(r"\bu?int\d|%", script.source(p)))
    plant(monkeypatch)
    program, error = first_failure(claim, without_indices)
    assert "is off by" in str(error)
    monkeypatch.undo()
    claim(program)


def test_a_fault_that_only_nan_shows_is_caught(monkeypatch):
    claim = partial(claims.equals_numpy, device="reference")
    monkeypatch.setattr(T, "maximum", lambda a, b: T.where(a > b, a, b))
    programs = seeded_programs(2000, orders=[0], work=2000, effort=30, having=["NaN or infinity"])
    program, error = first_failure(claim, (p for p in programs if "maximum" in script.source(p)))
    assert "is off by inf" in str(error)
    monkeypatch.undo()
    claim(program)


@pytest.mark.parametrize(("measure", "other"), [("work", "peak_bytes"), ("peak_bytes", "work")])
def test_a_write_that_touches_the_whole_table_is_caught_by_each_measure(monkeypatch, measure, other):
    write = T.set_subtensor
    monkeypatch.setattr(T, "set_subtensor", lambda part, new: T.arctan(T.tan(write(part, new) / 9)) * 9)
    monkeypatch.setattr(claims, "_OVERHEAD", claims._OVERHEAD._replace(**{other: math.inf}))
    with pytest.raises(AssertionError, match=f"at 10 times S, {measure} grows"):
        claims.cost_grows_like_the_plain_loops(tables.write_program(tables.Recipe("set"), S=40, V=200))


def test_a_failure_is_shrunk_to_a_short_script():
    def has_no_softmax(program):
        assert "softmax" not in script.source(program)

    long_ones = (p for p in seeded_programs(300) if len(p.inputs) > 12)
    program, _ = first_failure(has_no_softmax, long_ones)
    with pytest.raises(AssertionError) as caught:
        verify(has_no_softmax, program)
    [shrunk] = caught.value.__notes__
    assert "softmax" in shrunk
    assert shrunk.count("T.tensor(") <= 4


def test_the_generator_reaches_each_feature():
    programs = list(seeded_programs(300))
    text = "\n".join(map(script.source, programs))
    patterns = r"""
        \s@\s \.sum\(\d argmax softmax cumsum set_subtensor inc_subtensor concatenate reshape transpose
        \[v\d+:v\d+\] x\d+\[s\d+\] ifelse until n_steps go_backwards truncate_gradient checkpoint
        updates\.update dict\(input= taps=\[-10 float16 float64 uint8
        strided spoiled se\.jit se\.recur RandomStream M\d+=1\b
        S=0 B=0 H=17 B=70 S=300 H=257 B=20011
    """
    assert [pattern for pattern in patterns.split() if not re.search(pattern, text)] == []
    assert any(isinstance(inner, Loop) for p in programs for loop in p.loops() for inner in loop.body)
