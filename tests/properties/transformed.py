"""What must hold of every program under `vmap` and forward mode. The untransformed program is the oracle."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

import scanengine as se
import scanengine.tensor as T
from tests.properties import script

MEMBERS = 3
WITHOUT = ["NaN or infinity", "random stream", "update of rows", "update in a loop"]


def _summary(y):
    """Of a fixed shape, though a member's history may have its own length."""
    weights = T.cos(T.arange(y.shape[0])).reshape((-1, *[1] * (y.ndim - 1))) if y.ndim else 1
    return (T.tanh(y.astype("float64")) * weights).sum()


def _agree(got, want):
    for at, (a, b) in enumerate(zip(got, want, strict=True)):
        scale = 1 + np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-7 * scale, err_msg=f"result {at}")


def vmap_equals_a_loop_over_members(program, device):
    """The program may take gradients itself. That of the mapped program is compared too."""
    loaded = script.load(program)
    arguments, shared = loaded["arguments"], [x for x in loaded["shared"] if x.dtype.kind == "f"]
    rng = np.random.default_rng(len(script.source(program)))
    axes = [0 if rng.random() < 0.7 else None for _ in arguments]
    drawn = [loaded["data"](program.seeds[0] + 7 * member, **program.calls[0]) for member in range(MEMBERS)]
    members = [
        [each[x.name] if axis == 0 else drawn[0][x.name] for x, axis in zip(arguments, axes, strict=True)]
        for each in drawn
    ]
    floats = [at for at, x in enumerate(arguments) if x.dtype.kind == "f"]

    def model(*arguments):
        return T.stack([_summary(y) for y in loaded["model"](*(x.copy() for x in arguments))[0]])

    def with_gradients(model, *arguments):
        wrt = [*(arguments[at] for at in floats), *shared] if program.order < 2 else []
        return [found := model(*arguments), *se.grad(found.sum(), wrt, disconnected_inputs="ignore")]

    one = se.jit(lambda *xs: with_gradients(model, *xs), device="reference")
    mapped = se.vmap(model, tuple(axes), axis_size=MEMBERS)
    many = se.jit(lambda *xs: with_gradients(mapped, *xs), device=device)
    stacked = [np.stack(each) if axis == 0 else each[0] for *each, axis in zip(*members, axes, strict=True)]
    is_own = [True, *(axes[at] == 0 for at in floats), *[False] * len(shared)]
    looped = zip(*(one(*member) for member in members), strict=True)
    _agree(
        many(*stacked),
        [np.stack(each) if own else sum(each) for each, own in zip(looped, is_own, strict=False)],
    )


def jvp_is_the_transpose_of_vjp(program, device):
    loaded = script.load(replace(program, order=min(program.order, 1)))
    arguments, values = loaded["arguments"], loaded["calls"][0]
    wrt = [x for x in (*arguments, *loaded["shared"]) if x.dtype.kind == "f"]
    costs = [_summary(y) for y in loaded["model"](*arguments)[0]]
    cost = sum(T.sin(each + at) for at, each in enumerate(costs))
    lines = [np.random.default_rng(0).normal(size=values[x.name].shape) for x in wrt]
    forward = se.pushforward(cost, wrt, lines, disconnected_inputs="ignore")
    slopes = se.grad(cost, wrt, disconnected_inputs="ignore")
    backward = sum((g * line).sum() for g, line in zip(slopes, lines, strict=True))
    f = se.function(arguments, [forward, backward + 0 * cost], device=device, on_unused_input="ignore")
    got, want = f(*(values[x.name] for x in arguments))
    _agree([got], [want])
