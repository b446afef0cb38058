"""The five recurrences of the race, at any sizes and dtype. `benchmarks/gpu.py` times them too."""

from typing import NamedTuple

import numpy as np

import scanengine as se
import scanengine.tensor as T
from benchmarks.workloads.cells import recurrence
from benchmarks.workloads.workload import Module

CELLS = ("lstm", "gru", "lnlstm", "garch", "hmm")


SYMBOLIC = Module(
    T, mean=lambda v: v.mean(axis=-1, keepdims=True), logsumexp=lambda v: T.logsumexp(v, axis=0)
)


class Workload(NamedTuple):
    cell: str
    hidden: int = 16
    batch: int = 3
    dtype: str = "float32"

    def arguments(self, steps):
        """The sequence, then the parameters."""
        rng, hidden = np.random.default_rng(0), self.hidden
        if self.cell == "garch":
            arrays = [rng.normal(size=(steps, self.batch)), np.array([0.1, 0.1, 0.8])]
        elif self.cell == "hmm":
            arrays = [-rng.random((steps, hidden)), np.log(rng.dirichlet(np.ones(hidden), hidden))]
        else:
            gates = (3 if self.cell == "gru" else 4) * hidden
            shapes = [(hidden, gates), (hidden, gates), (gates,)]
            arrays = [rng.normal(size=shape) * hidden**-0.5 for shape in shapes]
            arrays.insert(0, np.random.default_rng(1).normal(size=(steps, self.batch, hidden)))
        return [array.astype(self.dtype) for array in arrays]

    def initial(self):
        if self.cell == "garch":
            return [np.ones(self.batch, self.dtype)]
        if self.cell == "hmm":
            return [np.zeros(self.hidden, self.dtype)]
        return [np.zeros((self.batch, self.hidden), self.dtype)] * (1 if self.cell == "gru" else 2)

    def step(self, xp):
        """``(x, *state, *parameters) -> state``"""
        return recurrence(self.cell, xp, self.hidden)

    def cost(self, xp, x, states):
        if self.cell == "garch":
            return (xp.log(states[:-1]) + x[1:] * x[1:] / states[:-1]).sum()
        return xp.logsumexp(states[-1]) if self.cell == "hmm" else (states * states).sum(-1).mean()

    def function(self, device, *, trains):
        """Gives the states, or with `trains` the cost and its gradients."""
        x, *parameters = self.arguments(1)
        x = T.tensor("x", shape=("T", *x.shape[1:]), dtype=self.dtype)
        parameters = [T.tensor(shape=each.shape, dtype=self.dtype) for each in parameters]
        start = [T.constant(state) for state in self.initial()]
        [states, *_], _ = se.scan(self.step(SYMBOLIC), [x], start, parameters, return_list=True)
        cost = self.cost(SYMBOLIC, x, states)
        outputs = [cost, *se.grad(cost, parameters)] if trains else [states]
        return se.function([x, *parameters], outputs, device=device)
