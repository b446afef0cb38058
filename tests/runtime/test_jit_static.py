"""Static arguments share a trace only if no trace could tell them apart."""

import collections
import dataclasses
import enum

import numpy as np
import pytest

import scanengine as se
from scanengine import nn
from tests.numeric import assert_same, breadth_device  # noqa: F401


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def __eq__(self, other):
        return self.scale == other.scale

    def __hash__(self):
        return hash(self.scale)


Pair = collections.namedtuple("Pair", "first second")
HOLDERS = {
    "bare": (lambda k: k, lambda held: held),
    "dataclass": (Options, lambda held: held.scale),
    "named tuple": (lambda k: Pair(k, 0), lambda held: held.first),
    "frozenset": (lambda k: frozenset([k]), min),
    "slots": (Slotted, lambda held: held.scale),
    "nested": (lambda k: Options((frozenset([Options(k)]),)), lambda held: min(held.scale[0]).scale),
}
X = np.array([True])


def test_static_dataclasses_that_are_equal_but_of_other_types_do_not_share_a_trace(device):
    f, x = se.jit(lambda x, options: x * options.scale, static="options"), np.int8([100])
    f(x, Options(2))
    np.testing.assert_array_equal(f(x, Options(2.0)), x * 2.0)


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_spelling_of_a_number_is_traced_once(holder):
    (hold, take), seen = HOLDERS[holder], []
    f = se.jit(lambda x, held: seen.append(take(held)) or x, static="held")
    numbers = [1, 1.0, True, np.float32(1), np.int8(1), enum.IntEnum("Level", "low").low, 0.0, -0.0]
    for number in numbers * 2:
        f(X, hold(number))
    assert list(map(repr, seen)) == list(map(repr, numbers))


def test_nan_is_traced_once():
    f = se.jit(lambda x, k: x * k, static="k")
    f(X, float("nan")), f(X, float("nan"))
    assert f.stats.compiles == 1


def test_equal_keys_of_other_types_come_back_as_they_were_given():
    f = se.jit(lambda nest: nest)
    assert [type(*f({key: X})) for key in (1, 1.0, True)] == [int, float, bool]


def test_the_python_arguments_of_a_module_are_told_apart_too():
    class Scale(nn.Module):
        def forward(self, x, options):
            return x * options.scale

    layer, x = Scale(), np.int8([100])
    assert_same([layer(x, Options(1)), layer(x, Options(1.0))], [x, x * 1.0])
