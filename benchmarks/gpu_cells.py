"""The cells of the GPU benchmarks, written once for scanengine, JAX and PyTorch."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import scanengine as se
import scanengine.tensor as T
from benchmarks.workloads.cells import recurrence
from benchmarks.workloads.sequence_models import deltanet_step, mamba_step, mingru_step
from benchmarks.workloads.workload import Module

GATED = ("lstm", "gru", "lnlstm")
NAMES = (*GATED, "mingru", "mamba", "deltanet", "kalman", "garch", "hmm")
MAMBA_ORDER = 16
KALMAN_SEEN = 2
LOSS_SCALE = 64
"""Without it, a gated cell's cotangents are subnormal in float16, and its gradients lose two digits."""

SYMBOLIC = Module(
    T,
    scan=se.recur,
    mean=lambda v: v.mean(axis=-1, keepdims=True),
    logsumexp=lambda v: T.logsumexp(v, axis=0),
)


class Cell(NamedTuple):
    """`hidden` is the width, or the states of a filter or an HMM. DeltaNet's `batch` counts heads."""

    name: str
    hidden: int
    batch: int
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.name} H={self.hidden} B={self.batch} {self.dtype}"

    def shapes(self) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """Those of one step of each sequence, and those of the parameters."""
        name, hidden, batch, _ = self
        gates, heads = (3 if name == "gru" else 4) * hidden, _heads(batch)
        return {
            "mingru": ([(batch, hidden)] * 2, []),
            "mamba": ([(batch, hidden)] * 2 + [(batch, MAMBA_ORDER)] * 2, [(hidden, MAMBA_ORDER)]),
            "deltanet": ([(*heads, hidden)] * 3 + [heads] * 2, []),
            "kalman": ([(batch, KALMAN_SEEN)], [(batch, hidden, hidden), (batch, KALMAN_SEEN, hidden)]),
            "garch": ([(batch,)], [(3,)]),
            "hmm": ([(hidden,)], [(hidden, hidden)]),
        }.get(name, ([(batch, hidden)], [(hidden, gates), (hidden, gates), (gates,)]))

    def arguments(self, steps: int) -> list[np.ndarray]:
        """The sequences, then the parameters."""
        rng, (rows, shapes), small = np.random.default_rng(0), self.shapes(), self.hidden**-0.5
        scale = small if self.name == "deltanet" else 1
        sequences = [rng.standard_normal((steps, *row), "float32") * scale for row in rows]
        parameters = [rng.normal(size=shape) * small for shape in shapes]
        if self.name == "garch":
            parameters = [np.array([0.1, 0.1, 0.8])]
        elif self.name == "hmm":
            parameters = [np.log(rng.dirichlet(np.ones(self.hidden), self.hidden))]
        elif self.name == "kalman":
            parameters[0] = 0.9 * np.linalg.qr(parameters[0])[0]
        return [array.astype(self.dtype) for array in (*sequences, *parameters)]

    def trained(self) -> range:
        """The positions of the arguments that get gradients. A layer's sequences come from other layers."""
        rows, parameters = self.shapes()
        is_layer = self.name in ("mingru", "mamba", "deltanet")
        return range(0 if is_layer else len(rows), len(rows) + len(parameters))

    def outputs(self, xp: Any, *arguments: Any) -> Any:
        """What each step gives, stacked. ``xp.scan`` is as ``jax.lax.scan``."""
        name, hidden, batch, dtype = self
        count = len(self.shapes()[0])
        sequences, parameters = arguments[:count], arguments[count:]

        def full(*shape: int, value: float = 0) -> Any:
            return xp.asarray(np.full((), value, dtype)) + xp.zeros(shape, dtype)

        if name == "mingru":
            step, start = partial(mingru_step, xp), full(batch, hidden)
        elif name == "mamba":
            step, start = partial(mamba_step, xp, -xp.exp(*parameters)), full(batch, hidden, MAMBA_ORDER)
        elif name == "deltanet":
            step, start = partial(deltanet_step, xp), full(*_heads(batch), hidden, hidden)
        elif name == "kalman":
            noises = [xp.asarray(np.eye(n, dtype=dtype)) for n in (hidden, KALMAN_SEEN)]
            step = partial(_kalman_step, xp, *parameters, *noises)
            start = (full(batch, hidden, 1), full(batch, hidden, hidden) + noises[0])
        else:
            step = partial(_classic_step, recurrence(name, xp, hidden), parameters)
            states = [full(batch, hidden)] * (1 if name == "gru" else 2)
            start = {"garch": [full(batch, value=1)], "hmm": [full(hidden)]}.get(name, states)
        return xp.scan(step, start, sequences)[1]

    def cost(self, xp: Any, x: Any, outputs: Any) -> Any:
        """`x` is the first sequence."""
        if self.name == "garch":
            return (xp.log(outputs[:-1]) + x[1:] * x[1:] / outputs[:-1]).sum()
        if self.name == "hmm":
            return xp.logsumexp(outputs[-1])
        if self.name == "kalman":
            return outputs.mean()
        cost = (outputs * outputs).sum(-1).mean()
        return LOSS_SCALE * cost if self.name in GATED else cost

    def function(self, device: str, *, trains: bool) -> se.Function:
        """Gives the outputs, or with `trains` the cost and its gradients."""
        rows, parameters = self.shapes()
        shapes = [*(("T", *row) for row in rows), *parameters]
        inputs = [T.tensor(shape=shape, dtype=self.dtype) for shape in shapes]
        results = [self.outputs(SYMBOLIC, *inputs)]
        if trains:
            cost = self.cost(SYMBOLIC, inputs[0], *results)
            results = [cost, *se.grad(cost, [inputs[at] for at in self.trained()])]
        return se.function(inputs, results, device=device)


def _heads(count: int) -> tuple[int, int]:
    """As sequences of 8 heads, where that can be."""
    return (count // 8, 8) if count % 8 == 0 else (1, count)


def _classic_step(cell: Any, parameters: Sequence[Any], state: Any, inputs: Any) -> Any:
    state = cell(*inputs, *state, *parameters)
    return state, state[0]


def _kalman_step(xp: Any, a: Any, z: Any, q: Any, r: Any, state: Any, inputs: Any) -> Any:
    """Each filter of the batch has its own transition `a` and observation matrix `z`."""
    mean, cov = state
    error, seen = inputs[0][..., None] - z @ mean, z @ cov
    f = seen @ z.mT + r
    gain = xp.linalg.solve(f, seen).mT
    cost = xp.linalg.slogdet(f)[1] + (error * xp.linalg.solve(f, error)).sum((-1, -2))
    cov = a @ (cov - gain @ seen) @ a.mT + q
    return (a @ (mean + gain @ error), (cov + cov.mT) / 2), cost


TABLE = {
    "lstm": Cell("lstm", 768, 16, "float16"),
    "lnlstm": Cell("lnlstm", 768, 16, "float16"),
    "mingru": Cell("mingru", 1024, 16),
    "mamba": Cell("mamba", 1536, 8),
    "deltanet": Cell("deltanet", 128, 64),
    "kalman": Cell("kalman", 4, 4096),
    "garch": Cell("garch", 1, 1),
}
"""The sizes that people train, at which the cells are compared with cuDNN and JAX."""


def cells_named(text: str, known: Mapping[str, Cell], names: Sequence[str] = NAMES) -> list[Cell]:
    """For a command line: one of `known`, or ``name:hidden:batch[:dtype]``, whose parts may be lists."""
    if text in known:
        return [known[text]]
    parts = [part.split(",") for part in text.split(":")]
    cells = [":".join(each) for each in itertools.product(*parts)]
    pattern = rf"({'|'.join(names)}):([1-9]\d*):([1-9]\d*)(?::(float(?:16|32|64)))?"
    found = [match for each in cells if (match := re.fullmatch(pattern, each))]
    if len(found) < len(cells):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one of {', '.join(known)}; nor name:hidden:batch[:dtype], "
            f"where the name is one of {', '.join(names)}"
        )
    return [Cell(each[1], int(each[2]), int(each[3]), each[4] or "float32") for each in found]
