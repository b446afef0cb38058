"""Dynamic programs that label or align sequences."""

from typing import Any

import numpy as np

from .workload import Run, Wide, Workload, f32, portable


def crf_grad(rng: np.random.Generator, wide: Wide) -> Workload:
    """The log partition function of a linear-chain CRF, for a padded batch."""
    steps, batch, tags = 100, wide(32), wide(21)

    def model(xp: Any, emissions: Any, transitions: Any, mask: Any) -> Any:
        def step(alpha: Any, inputs: Any) -> Any:
            new = xp.logsumexp(alpha[:, :, None] + transitions, axis=1) + inputs[0]
            return xp.where(inputs[1][:, None], new, alpha), None

        return xp.logsumexp(xp.scan(step, emissions[0], (emissions[1:], mask[1:]))[0], axis=1).sum()

    mask = np.arange(steps)[:, None] < rng.integers(steps // 2, steps + 1, batch)
    return portable(model, [f32(rng, steps, batch, tags), f32(rng, tags, tags), mask], wrt=(0, 1))


def ctc_grad(rng: np.random.Generator, wide: Wide) -> Workload:
    """The CTC loss, beside PyTorch's hand-written kernel."""
    steps, batch, classes, letters = 300, wide(16), 32, wide(50)
    labels = rng.integers(1, classes, (batch, letters))
    spaced = np.zeros((batch, 2 * letters + 1), "int32")
    spaced[:, 1::2] = labels
    may_skip = np.pad(spaced[:, 2:] != spaced[:, :-2], ((0, 0), (2, 0)))
    logits = f32(rng, steps, batch, classes)

    def model(xp: Any, logits: Any, spaced: Any, may_skip: Any) -> Any:
        never = xp.full((batch, 2), -1e30, "float32")

        def step(alpha: Any, scores: Any) -> Any:
            wider = xp.concatenate([never, alpha], axis=1)
            ways = xp.stack([alpha, wider[:, 1:-1], xp.where(may_skip, wider[:, :-2], -1e30)])
            return xp.logsumexp(ways, axis=0) + xp.take_along_axis(scores, spaced, axis=1), None

        start = np.full(spaced_shape, -1e30, "float32")
        start[:, 0] = 0
        last = xp.scan(step, xp.asarray(start), xp.log_softmax(logits, axis=-1))[0]
        return -xp.logsumexp(last[:, -2:], axis=1).sum()

    def torch_kernel() -> Run:
        import torch

        x, y = torch.from_numpy(logits).requires_grad_(), torch.from_numpy(labels)

        def run() -> Any:
            loss = torch.nn.functional.ctc_loss(
                x.log_softmax(-1), y, [steps] * batch, [letters] * batch, reduction="sum"
            )
            return [loss.detach(), *torch.autograd.grad(loss, [x])]

        return run

    spaced_shape = spaced.shape
    return portable(model, [logits, spaced, may_skip], wrt=(0,), specialists={"torch": torch_kernel})


def dtw(rng: np.random.Generator, wide: Wide) -> Workload:
    """Dynamic time warping, a loop in a loop, beside the same loops in Numba."""
    a, b = rng.normal(size=wide(1000)), rng.normal(size=wide(1200))
    top = np.r_[0, np.full(len(b), 1e30)]

    def model(xp: Any, a: Any, b: Any, top: Any) -> Any:
        def row(above: Any, x: Any) -> Any:
            def cell(left: Any, inputs: Any) -> Any:
                y, up, corner = inputs
                here = (x - y) ** 2 + xp.minimum(left, xp.minimum(up, corner))
                return here, here

            cells = xp.scan(cell, top[1], (b, above[1:], above[:-1]))[1]
            return xp.concatenate([top[1:2], cells]), None

        return xp.scan(row, top, a)[0][-1]

    def by_hand() -> Run:
        import numba

        @numba.njit
        def run(a: Any, b: Any, top: Any) -> Any:
            above, cells = top.copy(), top.copy()
            for x in a:
                cells[0] = 1e30
                for j in range(len(b)):
                    cells[j + 1] = (x - b[j]) ** 2 + min(cells[j], min(above[j + 1], above[j]))
                above, cells = cells, above
            return above[-1]

        return lambda: [run(a, b, top)]

    return portable(model, [a, b, top], specialists={"numba": by_hand})
