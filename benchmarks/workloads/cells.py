"""Classic cells, beside the fused kernels that PyTorch and ONNX Runtime have for some of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .workload import Module, Run, Workload

Sizes = Sequence[int]
Arrays = list[np.ndarray]

# name: (cell, with gradient, (steps, batch, input width, hidden width))
CELLS = {
    "lstm-stream": ("lstm", False, (1000, 1, 64, 128)),
    "lstm-infer": ("lstm", False, (100, 32, 128, 256)),
    "lstm-train": ("lstm", True, (100, 32, 128, 256)),
    "gru-train": ("gru", True, (100, 32, 128, 256)),
    "lnlstm-train": ("lnlstm", True, (200, 8, 32, 64)),
    "garch-grad": ("garch", True, (100_000, 0, 0, 0)),
    "hmm-grad": ("hmm", True, (10_000, 0, 0, 16)),
}


def workload(name: str, sizes: Sizes) -> Workload:
    cell, train, _ = CELLS[name]
    builders = {"jax": build_jax}
    if cell not in ("garch", "hmm"):  # which take PyTorch seconds a call
        builders["torch"] = build_torch
    if cell == "lstm" and not train:
        builders["onnxruntime"] = build_onnxruntime
    builders |= {"pytensor": build_pytensor, "scanengine": build_scanengine}
    args = arguments(cell, *sizes)
    return {who: partial(build, cell, train, sizes, args) for who, build in builders.items()}


def arguments(cell: str, steps: int, batch: int, width: int, hidden: int) -> Arrays:
    """The sequence first, then the parameters."""
    rng = np.random.default_rng(0)
    if cell == "garch":
        return [rng.normal(size=steps), np.array([0.1, 0.1, 0.8])]
    if cell == "hmm":
        return [-rng.random((steps, hidden)), np.log(rng.dirichlet(np.ones(hidden), hidden))]
    gates = (3 if cell == "gru" else 4) * hidden
    shapes = [(steps, batch, width), (width, gates), (hidden, gates), (gates,)]
    scales = [1, width**-0.5, hidden**-0.5, 0.1]
    return [(rng.normal(size=s) * k).astype("float32") for s, k in zip(shapes, scales, strict=True)]


def recurrence(cell: str, xp: Any, hidden: int) -> Callable[..., list[Any]]:
    """The step as a user writes it, `(x, *state, *params) -> state`, for any array module."""

    def norm(v: Any) -> Any:
        v = v - xp.mean(v)
        return v / xp.sqrt(xp.mean(v * v) + 1e-5) / 4  # a small gain keeps the gradient tame

    def gates(z: Any, n: int) -> list[Any]:
        return [z[:, k * hidden : (k + 1) * hidden] for k in range(n)]

    def lstm(x: Any, h: Any, c: Any, w: Any, u: Any, b: Any, norm: Any = lambda v: v) -> list[Any]:
        i, f, g, o = gates(norm(x @ w) + norm(h @ u) + b, 4)
        c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
        return [xp.sigmoid(o) * xp.tanh(norm(c)), c]

    def gru(x: Any, h: Any, w: Any, u: Any, b: Any) -> list[Any]:
        (xr, xz, xn), (hr, hz, hn) = gates(x @ w + b, 3), gates(h @ u, 3)
        z = xp.sigmoid(xz + hz)
        return [(1 - z) * xp.tanh(xn + xp.sigmoid(xr + hr) * hn) + z * h]

    return {
        "lstm": lstm,
        "lnlstm": lambda *a: lstm(*a, norm=norm),
        "gru": gru,
        "garch": lambda r, s, p: [p[0] + p[1] * r * r + p[2] * s],
        "hmm": lambda e, a, m: [xp.logsumexp(a[:, None] + m) + e],
    }[cell]


def initial(cell: str, batch: int, hidden: int) -> Arrays:
    if cell == "garch":
        return [np.array(1.0)]
    if cell == "hmm":
        return [np.zeros(hidden)]
    return [np.zeros((batch, hidden), "float32") for _ in range(1 if cell == "gru" else 2)]


def cost(cell: str, xp: Any, x: Any, states: Any) -> Any:
    if cell == "garch":
        return (xp.log(states[:-1]) + x[1:] * x[1:] / states[:-1]).sum()
    return xp.logsumexp(states[-1]) if cell == "hmm" else (states * states).sum()


def symbolic(se: Any, tt: Any, cell: str, train: bool, sizes: Sizes, args: Arrays) -> Run:
    xp = Module(
        tt, mean=lambda v: v.mean(axis=-1, keepdims=True), logsumexp=lambda v: tt.logsumexp(v, axis=0)
    )
    x = tt.tensor(name="x", shape=args[0].shape, dtype=str(args[0].dtype))
    params = [tt.tensor(name="p", shape=a.shape, dtype=str(a.dtype)) for a in args[1:]]
    start = [tt.constant(s) for s in initial(cell, sizes[1], sizes[3])]
    out, _ = se.scan(recurrence(cell, xp, sizes[3]), sequences=[x], outputs_info=start, non_sequences=params)
    states = out[0] if isinstance(out, (list, tuple)) else out
    loss = cost(cell, xp, x, states)
    f = se.function([x, *params], [loss, *se.grad(loss, params)] if train else [states])
    return lambda: f(*args)


def build_scanengine(*job: Any) -> Run:
    import scanengine as se
    import scanengine.tensor as tt

    return symbolic(se, tt, *job)


def build_pytensor(*job: Any) -> Run:
    import pytensor
    import pytensor.tensor as tt

    pytensor.config.floatX = str(job[-1][0].dtype)
    return symbolic(pytensor, tt, *job)


def build_jax(cell: str, train: bool, sizes: Sizes, args: Arrays) -> Run:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", args[0].dtype == np.float64)
    xp = Module(
        jnp,
        sigmoid=jax.nn.sigmoid,
        mean=lambda v: v.mean(-1, keepdims=True),
        logsumexp=lambda v: jax.nn.logsumexp(v, 0),
    )
    step = recurrence(cell, xp, sizes[3])

    def states(params: Any, x: Any) -> Any:
        def body(state: Any, xt: Any) -> Any:
            state = step(xt, *state, *params)
            return state, state[0]

        return jax.lax.scan(body, [jnp.asarray(s) for s in initial(cell, sizes[1], sizes[3])], x)[1]

    f = jax.jit(jax.value_and_grad(lambda p, x: cost(cell, xp, x, states(p, x))) if train else states)
    x, *params = map(jnp.asarray, args)
    return lambda: jax.tree.leaves(jax.block_until_ready(f(params, x)))


def build_torch(cell: str, train: bool, sizes: Sizes, args: Arrays) -> Run:
    """The fused layer where PyTorch has one, else the eager loop."""
    import torch

    xp = Module(torch, mean=lambda v: v.mean(-1, keepdim=True))
    x, *params = map(torch.from_numpy, args)
    if cell == "lnlstm":
        step = recurrence(cell, xp, sizes[3])
        params = [p.requires_grad_() for p in params]

        def states() -> Any:
            state, out = [torch.from_numpy(s) for s in initial(cell, sizes[1], sizes[3])], []
            for xt in x:
                state = step(xt, *state, *params)
                out.append(state[0])
            return torch.stack(out)
    else:
        layer = (torch.nn.LSTM if cell == "lstm" else torch.nn.GRU)(sizes[2], sizes[3])
        w, u, b = params
        layer.load_state_dict(
            {"weight_ih_l0": w.T, "weight_hh_l0": u.T, "bias_ih_l0": b, "bias_hh_l0": 0 * b}
        )
        params = [layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0]

        def states() -> Any:
            return layer(x)[0]

    def run() -> list[Any]:
        with torch.set_grad_enabled(train):
            if not train:
                return [states()]
            loss = cost(cell, xp, x, states())
            grads = torch.autograd.grad(loss, params)
            return [loss.detach(), *(g if cell == "lnlstm" else g.t() for g in grads)]

    return run


def build_onnxruntime(cell: str, train: bool, sizes: Sizes, args: Arrays) -> Run:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x, w, u, b = args

    def iofc(m: np.ndarray) -> np.ndarray:
        i, f, g, o = np.split(m, 4)
        return np.concatenate([i, o, f, g])[None]

    weights = {"W": iofc(w.T), "R": iofc(u.T), "B": np.concatenate([iofc(b), 0 * iofc(b)], 1)}
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["X", "W", "R", "B"], ["Y"], hidden_size=sizes[3])],
        "lstm",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(v, k) for k, v in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: session.run(None, {"X": x})
