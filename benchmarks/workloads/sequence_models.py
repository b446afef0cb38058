"""Recurrent layers of sequence models, written as their papers state them."""

from functools import partial
from typing import Any

import numpy as np

from .workload import Run, Wide, Workload, f32, portable


def mingru_step(xp: Any, h: Any, x: Any) -> Any:
    z = xp.sigmoid(x[0])
    h = (1 - z) * h + z * x[1]
    return h, h


def mamba_step(xp: Any, a: Any, h: Any, inputs: Any) -> Any:
    x, delta, b, c = inputs
    dt = xp.softplus(delta)[:, :, None]
    h = xp.exp(dt * a) * h + dt * x[:, :, None] * b[:, None, :]
    return h, (h * c[:, None, :]).sum(-1)


def deltanet_step(xp: Any, s: Any, inputs: Any) -> Any:
    q, k, v, beta, decay = inputs
    s = s * xp.sigmoid(decay + 3)[..., None, None]
    error = (v - xp.einsum("bhk,bhkv->bhv", k, s)) * xp.sigmoid(beta)[..., None]
    s = s + k[..., :, None] * error[..., None, :]
    return s, xp.einsum("bhk,bhkv->bhv", q, s)


def mingru_train(rng: np.random.Generator, wide: Wide) -> Workload:
    """A gated linear recurrence with a diagonal transition."""
    steps, batch, width = 2048, wide(8), wide(128)

    def model(xp: Any, gate: Any, new: Any) -> Any:
        step = partial(mingru_step, xp)
        return (xp.scan(step, xp.zeros((batch, width), "float32"), (gate, new))[1] ** 2).sum()

    def tuned(xp: Any, gate: Any, new: Any) -> Any:
        import jax

        z = xp.sigmoid(gate)
        hs = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (1 - z, z * new))[1]
        return (hs**2).sum()

    return portable(model, [f32(rng, steps, batch, width) for _ in "zh"], wrt=(0, 1), jax_tuned=tuned)


def mamba_train(rng: np.random.Generator, wide: Wide) -> Workload:
    """The selective scan: a state of 16 numbers for each channel."""
    steps, batch, width, order = 512, wide(4), wide(256), 16

    def model(xp: Any, x: Any, delta: Any, b: Any, c: Any, log_a: Any) -> Any:
        step = partial(mamba_step, xp, -xp.exp(log_a))
        return (xp.scan(step, xp.zeros((batch, width, order), "float32"), (x, delta, b, c))[1] ** 2).mean()

    args = [f32(rng, steps, batch, n) for n in (width, width, order, order)] + [
        f32(rng, width, order, scale=0.5)
    ]
    return portable(model, args, wrt=(0, 1, 2, 3, 4))


def deltanet_train(rng: np.random.Generator, wide: Wide) -> Workload:
    """The gated delta rule: a matrix of state for each head."""
    steps, batch, heads, width = 256, wide(4), 4, wide(64)

    def model(xp: Any, q: Any, k: Any, v: Any, beta: Any, decay: Any) -> Any:
        step, start = partial(deltanet_step, xp), xp.zeros((batch, heads, width, width), "float32")
        return (xp.scan(step, start, (q, k, v, beta, decay))[1] ** 2).sum()

    def chunked(xp: Any, *inputs: Any) -> Any:
        from jax.scipy.linalg import solve_triangular

        def chunk(s: Any, inputs: Any) -> Any:
            q, k, v, beta, decay = (xp.moveaxis(x, 0, 2) for x in inputs)
            beta, g = xp.sigmoid(beta)[..., None], -xp.softplus(-decay - 3).cumsum(-1)[..., None]
            fade = xp.tril(xp.exp(xp.tril(g - g.mT)))
            mix, wanted = beta * (k @ k.mT) * fade, beta * (v - xp.exp(g) * (k @ s))
            errors = solve_triangular(mix, wanted, lower=True, unit_diagonal=True)
            out = xp.exp(g) * (q @ s) + ((q @ k.mT) * fade) @ errors
            return xp.exp(g[..., -1:, :]) * s + (k * xp.exp(g[..., -1:, :] - g)).mT @ errors, out

        chunks = [x.reshape(-1, 32, *x.shape[1:]) for x in inputs]
        return (xp.scan(chunk, xp.zeros((batch, heads, width, width), "float32"), chunks)[1] ** 2).sum()

    args = [f32(rng, steps, batch, heads, width, scale=width**-0.5) for _ in "qkv"]
    args += [f32(rng, steps, batch, heads) for _ in "bd"]
    return portable(model, args, wrt=(0, 1, 2, 3, 4), jax_tuned=chunked)


def gla_train(rng: np.random.Generator, wide: Wide) -> Workload:
    """Gated linear attention for one long sequence, beside the chunked form that people write by hand."""
    steps, heads, width = 1024, 4, wide(128)

    def model(xp: Any, q: Any, k: Any, v: Any, decay: Any) -> Any:
        def step(s: Any, inputs: Any) -> Any:
            q, k, v, decay = inputs
            s = xp.exp(decay)[..., None, None] * s + k[..., :, None] * v[..., None, :]
            return s, xp.einsum("bhk,bhkv->bhv", q, s)

        return (xp.scan(step, xp.zeros((1, heads, width, width), "float32"), (q, k, v, decay))[1] ** 2).sum()

    def chunked() -> Run:
        import torch

        leaves = [torch.from_numpy(x).requires_grad_() for x in args]

        def run() -> Any:
            s, loss = torch.zeros(1, heads, width, width), 0
            for q, k, v, decay in zip(*(x.movedim(0, 2).split(64, 2) for x in leaves), strict=True):
                g = decay.cumsum(-1)[..., None]
                loss = (
                    loss
                    + ((g.exp() * (q @ s) + ((q @ k.mT) * (g - g.mT).tril().exp().tril()) @ v) ** 2).sum()
                )
                s = g[..., -1:, :].exp() * s + (k * (g[..., -1:, :] - g).exp()).mT @ v
            return [loss.detach(), *torch.autograd.grad(loss, leaves)]

        return run

    args = [f32(rng, steps, 1, heads, width, scale=width**-0.5) for _ in "qkv"] + [
        -abs(f32(rng, steps, 1, heads)) / 10
    ]
    return portable(model, args, wrt=(0, 1, 2, 3), specialists={"torch-chunked": chunked})


def slstm_train(rng: np.random.Generator, wide: Wide) -> Workload:
    """xLSTM's scalar cell: exponential gates, and recurrent weights for each head."""
    steps, batch, heads, width = 200, wide(16), 4, wide(64)

    def model(xp: Any, x: Any, r: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, c, n, m = state
            pre = x + xp.einsum("bhd,hdg->bhg", h, r)
            i, f, z, o = (pre[..., k * width : (k + 1) * width] for k in range(4))
            f = m - xp.softplus(-f)
            m = xp.maximum(f, i)
            i, f = xp.exp(i - m), xp.exp(f - m)
            c, n = f * c + i * xp.tanh(z), f * n + i
            h = xp.sigmoid(o) * c / n
            return (h, c, n, m), h

        zero = xp.zeros((batch, heads, width), "float32")
        return (xp.scan(step, (zero, zero, zero + 1, zero), x)[1] ** 2).sum()

    args = [f32(rng, steps, batch, heads, 4 * width), f32(rng, heads, width, 4 * width, scale=width**-0.5)]
    return portable(model, args, wrt=(0, 1))


def attention_train(rng: np.random.Generator, wide: Wide) -> Workload:
    """A recurrent decoder with additive attention over an encoded sentence."""
    steps, source, batch, width = 40, wide(40), wide(32), wide(128)

    def model(xp: Any, x: Any, memory: Any, wk: Any, wq: Any, score: Any, wc: Any, u: Any) -> Any:
        keys = memory @ wk

        def step(h: Any, x: Any) -> Any:
            weights = xp.softmax(xp.tanh(keys + (h @ wq)[:, None, :]) @ score, axis=-1)
            h = xp.tanh(x + xp.einsum("bs,bsd->bd", weights, memory) @ wc + h @ u)
            return h, h

        return (xp.scan(step, xp.zeros((batch, width), "float32"), x)[1] ** 2).sum()

    def square() -> Run:
        return f32(rng, width, width, scale=0.8 * width**-0.5)

    args = [f32(rng, steps, batch, width), f32(rng, batch, source, width), square(), square()]
    args += [f32(rng, width, scale=width**-0.5), square(), square()]
    return portable(model, args, wrt=(1, 2, 3, 4, 5, 6))
