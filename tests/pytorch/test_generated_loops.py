"""Generated loops equal eager mode or are refused, and a bug that is planted in the rolling is caught."""

from collections import Counter

import pytest

import scanengine as se
from tests.pytorch.programs import verdict

pytestmark = pytest.mark.usefixtures("torch")


@pytest.mark.parametrize("first", [0, 15])
def test_generated_loops_equal_eager_mode_or_are_refused(first):
    verdicts = Counter(map(verdict, range(first, first + 15)))
    assert verdicts["rolled"] >= 6


def test_generated_code_for_generated_loops_equals_eager_mode():
    with se.config.change(device="cpu"):
        assert "rolled" in [verdict(seed) for seed in (100, 101)]


def the_first_number_for_all(original):
    return lambda self, column: original(self, [column[0]] * len(column))


def a_lag_of_one_step_at_most(original):
    return lambda self, value, initial: original(self, value, initial[-1:])


def any_source_will_do(original):
    return lambda self, start, period, trip: True


def rows_in_the_other_order(original):
    return lambda self, values, stride: original(self, values[::-1], -stride)


@pytest.mark.parametrize(
    ("target", "bug"),
    [
        ("roll._Iterations._number", the_first_number_for_all),
        ("roll._Iterations._lagging", a_lag_of_one_step_at_most),
        ("runs.RunFinder._continues", any_source_will_do),
        ("joins._Joiner._block", rows_in_the_other_order),
    ],
)
def test_a_planted_bug_is_caught_by_its_wrong_numbers(monkeypatch, target, bug):
    module, kind, name = target.split(".")
    owner = getattr(pytest.importorskip(f"scanengine.torch._rolling.{module}"), kind)
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    for seed in range(30):
        try:
            verdict(seed)
        except AssertionError as failure:
            if "not close" in str(failure):
                return
    pytest.fail("no generated loop showed the bug")
