import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, assert_same, check_gradient, run


def root(a, **options):
    return se.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a, **options)


@pytest.mark.parametrize("a", [1.0, 9.0])
def test_it_runs_as_many_steps_as_it_needs_even_none(a, device):
    got = run(lambda a: [root(a), se.grad(root(a), a), se.pushforward(root(a), a, 1)], a)
    assert_close(got, [a**0.5, *[1 if a == 1 else 0.5 / a**0.5] * 2])


def test_second_derivatives():
    check_gradient(
        lambda x: se.while_loop(lambda h: h.sum() < 9, lambda h: h * x + 1, x), np.array([1.1, 0.7])
    )


def test_a_nest_of_python_numbers_settles():
    def collatz(n):
        def body(s):
            return {"n": T.where(s["n"] % 2, 3 * s["n"] + 1, s["n"] // 2), "steps": s["steps"] + 1}

        return se.while_loop(lambda s: s["n"] != 1, body, {"n": n, "steps": 0})["steps"]

    assert_same(run(se.vmap(collatz), np.array([1, 6, 27])), [0, 8, 111])


def test_max_steps_is_an_error_only_while_the_condition_holds(device):
    f = se.jit(lambda x, most: se.while_loop(lambda h: h < 8, lambda h: 2 * h, x, max_steps=most))
    assert (f(1.0, 3), f(9.0, 0)) == (8, 9)
    for most in (2, 0):
        with pytest.raises(se.ShapeError, match=f"max_steps of {most}") as caught:
            f(1.0, most)
        assert "se.while_loop" in caught.value.origin[-1].line


@pytest.mark.parametrize(
    ("cond", "body", "error", "words"),
    [
        (lambda x: x < 1, lambda x: x, TypeError, "must be a scalar"),
        (lambda x: x[0] < 1, lambda x: (x, x), TypeError, r"starts as \*, but the step returned \(\*, \*\)"),
        (lambda x: x[0] < 1, lambda x: x[1:], se.ShapeError, "but the step returns"),
        (lambda: True, lambda x: x, TypeError, "passes the state to cond"),
    ],
)
def test_misuse(cond, body, error, words):
    with pytest.raises(error, match=words):
        se.while_loop(cond, body, T.zeros(2))
