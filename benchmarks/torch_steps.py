"""One training step of the same loops, by every way from PyTorch into the engine and by PyTorch's own.

    python benchmarks/torch_steps.py [NAME ...] [--device cpu] [--threads N] [--limit SECONDS] [--longer K]

A step is the forward pass and the gradients of every argument, which are compared with eager mode's first.
`torch.compile` and PyTorch's scan operator each run in a process of their own, from an empty cache, and are
stopped at the limit; 0 leaves them out. The exit code is 1 if `scan` or `wrap` takes more than 1.2 of the
time of `se.function`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

import scanengine as se
import scanengine.tensor as T
import scanengine.torch

MOST = 1.2
ROUNDS = 40
Step = Callable[[], list[Any]]


class Loop(NamedTuple):
    cell: Callable[..., Any]
    """From an array module, the states, the rows and the weights, to the new states and an output."""
    states: list[tuple[int, ...]]
    sequences: list[tuple[int, ...]]
    weights: list[tuple[int, ...]]


def longer(loop: Loop, times: int) -> Loop:
    return loop._replace(sequences=[(times * steps, *rest) for steps, *rest in loop.sequences])


def layer_norm_lstm(xp: ModuleType, states: Any, rows: Any, weights: Any) -> Any:
    def norm(v: Any) -> Any:
        v = v - v.mean(axis=-1, keepdims=True)
        # The small gain keeps the gradient from exploding over 200 steps.
        return v / xp.sqrt((v * v).mean(axis=-1, keepdims=True) + 1e-5) / 4

    (h, c), [x], (w, u, b) = states, rows, weights
    gates = norm(x @ w) + norm(h @ u) + b
    i, f, g, o = (gates[:, k * 64 : (k + 1) * 64] for k in range(4))
    c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
    h = xp.sigmoid(o) * xp.tanh(norm(c))
    return [h, c], h


def minimal_gru(xp: ModuleType, states: Any, rows: Any, weights: Any) -> Any:
    [h], [x], (gate, new) = states, rows, weights
    h = h + xp.sigmoid(x @ gate) * (x @ new - h)
    return [h], h


def gated_attention(xp: ModuleType, states: Any, rows: Any, weights: Any) -> Any:
    [s], (q, k, v, g) = states, rows
    s = s * xp.sigmoid(g)[..., None] + k[..., None] * v[..., None, :]
    return [s], (q[..., None] * s).sum(axis=-2)


LOOPS = {
    "layer-norm-lstm": Loop(layer_norm_lstm, [(8, 64)] * 2, [(200, 8, 32)], [(32, 256), (64, 256), (256,)]),
    "minimal-gru": Loop(minimal_gru, [(8, 128)], [(512, 8, 64)], [(64, 128)] * 2),
    "gated-attention": Loop(gated_attention, [(4, 4, 32, 32)], [(512, 4, 4, 32)] * 4, []),
}


def python_loop(step: Callable[..., Any], states: Any, sequences: Any) -> Any:
    outputs = []
    for rows in zip(*sequences, strict=True):
        states, y = step(states, list(rows))
        outputs.append(y)
    return states, torch.stack(outputs)


def pytorchs_scan(step: Callable[..., Any], states: Any, sequences: Any) -> Any:
    from torch._higher_order_ops import scan

    def unaliased(states: Any, rows: Any) -> Any:
        states, y = step(states, rows)
        return [x.clone() for x in states], y.clone()

    return scan(unaliased, states, sequences)


def forward(loop: Loop, xp: ModuleType, run: Callable[..., Any]) -> Callable[..., Any]:
    def outputs(states: Any, sequences: Any, weights: Any) -> Any:
        return run(lambda states, rows: loop.cell(xp, states, rows, weights), states, sequences)[1]

    return outputs


OURS = {
    "wrap": lambda loop: scanengine.torch.wrap(forward(loop, T, se.recur)),
    "scan": lambda loop: forward(loop, torch, scanengine.torch.scan),
    "compile": lambda loop: scanengine.torch.compile(forward(loop, torch, python_loop)),
}
PYTORCHS = {
    "torch.compile": lambda loop: torch.compile(forward(loop, torch, python_loop)),
    "torch scan": lambda loop: torch.compile(forward(loop, torch, pytorchs_scan), fullgraph=True),
}


class Race:
    def __init__(self, loop: Loop, device: str) -> None:
        torch.manual_seed(0)
        self._loop, self._device = loop, device
        self._arguments = [
            [(torch.randn(shape, device=device) / 8).requires_grad_() for shape in shapes]
            for shapes in loop[1:]
        ]
        self._leaves = [x for group in self._arguments for x in group]
        self._cotangent = torch.randn_like(forward(loop, torch, python_loop)(*self._arguments))
        self.eager = self.in_pytorch(forward(loop, torch, python_loop))
        self._expected = self.eager()

    def in_pytorch(self, fn: Callable[..., Any]) -> Step:
        return lambda: list(torch.autograd.grad(fn(*self._arguments), self._leaves, self._cotangent))

    def in_the_engine(self) -> Step:
        groups = [[T.tensor(shape=(None,) * x.ndim) for x in group] for group in self._arguments]
        inputs, ys = [x for group in groups for x in group], forward(self._loop, T, se.recur)(*groups)
        cotangent = T.tensor(shape=(None,) * ys.ndim)
        gradients = se.grad(None, inputs, known_grads={ys: cotangent})
        f = se.function([*inputs, cotangent], [ys, *gradients], device=self._device)
        tensors = [x.detach() for x in (*self._leaves, self._cotangent)]
        arrays = [x.numpy() for x in tensors] if self._device == "cpu" else tensors
        return lambda: f(*arrays)[1:]

    def seconds(self, step: Step) -> float:
        began = time.perf_counter()
        step()
        if self._device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def first(self, step: Step) -> float:
        """The time of the first step. The second is checked."""
        seconds = self.seconds(step)
        for found, expected in zip(map(torch.from_dlpack, step()), self._expected, strict=True):
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max().item())
        return seconds


def rival(name: str, way: str, limit: float) -> tuple[float, float] | str:
    """The first and the best step, or why there are none."""
    with tempfile.TemporaryDirectory() as cache:
        options = [x for x in sys.argv[1:] if x not in LOOPS]
        child = subprocess.Popen(
            [sys.executable, __file__, name, *options, "--only", way],
            env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            out, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return f"not compiled after {limit:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if child.returncode:
        return "failed: " + next((x for x in errors.splitlines()[::-1] if "Error" in x), "")[:80]
    first, best = map(float, out.split())
    return first, best


def report(name: str, loop: Loop, device: str, limit: float) -> bool:
    race = Race(loop, device)
    steps = {
        "se.function": race.in_the_engine(),
        **{way: race.in_pytorch(make(loop)) for way, make in OURS.items()},
    }
    firsts = {way: race.first(step) for way, step in steps.items()}
    rounds = [
        {way: min(race.seconds(step) for _ in range(3)) for way, step in steps.items()} for _ in range(ROUNDS)
    ]
    rows: dict[str, Any] = {way: (firsts[way], min(each[way] for each in rounds)) for way in steps}
    rows["eager"] = 0, min(race.seconds(race.eager) for _ in range(5))
    rows |= {way: rival(name, way, limit) for way in PYTORCHS if limit}
    print(f"{name:16} {'step, ms':>9} {'to se.function':>15} {'first step, s':>14}")
    for way, row in rows.items():
        if not isinstance(row, str):
            row = f"{row[1] * 1e3:9.2f} {row[1] / rows['se.function'][1]:15.2f} {row[0]:14.1f}"
        print(f"  {way:14} {row}", flush=True)
    return all(rows[way][1] <= MOST * rows["se.function"][1] for way in ("wrap", "scan"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(LOOPS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, help="for both libraries; by default each chooses")
    parser.add_argument("--limit", type=float, default=300)
    parser.add_argument("--longer", type=int, default=1, help="multiplies the number of steps")
    parser.add_argument("--only", choices=PYTORCHS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.threads:
        se.config.threads = options.threads
        torch.set_num_threads(options.threads)
    loops = {name: longer(LOOPS[name], options.longer) for name in options.names or LOOPS}
    if options.only:
        race = Race(loop := loops[options.names[0]], options.device)
        step = race.in_pytorch(PYTORCHS[options.only](loop))
        print(race.first(step), min(race.seconds(step) for _ in range(5)))
        return 0
    with tempfile.TemporaryDirectory() as cache, se.config.change(cache_dir=cache):
        held = [report(name, loop, options.device, options.limit) for name, loop in loops.items()]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
