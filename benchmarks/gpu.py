"""Time loops on a GPU under each schedule, beside cuDNN, JAX and a PyTorch loop.

    python benchmarks/gpu.py [CELL ...] [--hidden 64,1024] [--batch 1,64] [--dtype float16] [--seconds 300]
    python benchmarks/gpu.py --toy      small cases, which only show that everything runs and agrees

Each case has a process and a time limit of its own. Every contender's results are compared with the
first's before it is timed, with arguments and results on the GPU, and float32 products in true float32.
A peer that cannot use the GPU is only compared, and nothing is timed on a simulated driver.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

REPOSITORY = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPOSITORY))

import scanengine as se  # noqa: E402
import scanengine.tensor as T  # noqa: E402
from benchmarks.workloads.workload import Module  # noqa: E402
from scanengine import nn  # noqa: E402
from scanengine.gpu.backend import CudaBackend  # noqa: E402
from scanengine.gpu.device import open_device  # noqa: E402
from scanengine.gpu.schedules import only  # noqa: E402
from tests.gpu.cells import CELLS, Workload  # noqa: E402

NETWORKS = {"conv1d": "float32", "conv3d": "float16"}
SCHEDULES = ("rows", "cooperative", "launches")
TOLERANCES = {"float32": 2e-3, "float16": 5e-2}
"""Of the norm of each result."""
IS_SIMULATED = os.environ.get("CUDASIM") == "1"


class Case(NamedTuple):
    cell: str
    hidden: int
    batch: int
    dtype: str
    trains: bool
    steps: int

    @property
    def workload(self) -> Workload:
        return Workload(self.cell, self.hidden, self.batch, self.dtype)

    def __str__(self) -> str:
        sizes = {"garch": "B={batch} T={steps}", "hmm": "H={hidden} T={steps}"}.get(
            self.cell, "B={batch}" if self.cell in NETWORKS else "H={hidden} B={batch} T={steps}"
        )
        work = "training" if self.trains else "forward"
        return f"{self.cell} {sizes.format(**self._asdict())} {self.dtype} {work}"


class Contender(NamedTuple):
    name: str
    run: Callable[[], Sequence[Any]]
    """Returns when the results are ready."""
    to_host: Callable[[Any], Any]
    is_on_gpu: bool


def ours(case: Case, schedule: str | None) -> Contender | None:
    """None if the loops cannot take `schedule`."""
    arguments = list(map(CudaBackend("cuda").resident, case.workload.arguments(case.steps)))
    f = case.workload.function("cuda", trains=case.trains)
    with only(schedule) if schedule else contextlib.nullcontext():
        taken = dict.fromkeys(re.findall(rf"\): ({'|'.join(SCHEDULES)}): ", f.explain(*arguments)))
    if schedule and list(taken) != [schedule]:
        return None
    name = f"scanengine, {schedule or 'its choice: ' + ' and '.join(taken)}"
    return Contender(name, lambda: f(*arguments), se.DeviceArray.get, True)


def on_the_cpu(case: Case) -> Contender:
    f, arguments = case.workload.function("cpu", trains=case.trains), case.workload.arguments(case.steps)
    return Contender("scanengine on the CPU", lambda: f(*arguments), np.asarray, False)


def by_torch(name: str, compute: Callable[[], Sequence[Any]], trains: bool) -> Contender:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    is_on_gpu = torch.cuda.is_available()

    def run() -> Sequence[Any]:
        with torch.set_grad_enabled(trains):
            results = compute()
        if is_on_gpu:
            torch.cuda.synchronize()
        return results

    return Contender(name, run, lambda tensor: tensor.detach().cpu().numpy(), is_on_gpu)


def torch_peer(case: Case) -> Contender:
    """The fused layer where PyTorch has one, and otherwise its eager loop."""
    import torch

    workload, device = case.workload, "cuda" if torch.cuda.is_available() else "cpu"
    xp = Module(torch, mean=lambda v: v.mean(-1, keepdim=True), logsumexp=lambda v: torch.logsumexp(v, 0))
    x, *parameters = (torch.tensor(array, device=device) for array in workload.arguments(case.steps))
    start = [torch.tensor(state, device=device) for state in workload.initial()]
    layer = None
    if case.cell in ("lstm", "gru"):
        layer = getattr(torch.nn, case.cell.upper())(case.hidden, case.hidden, device=device, dtype=x.dtype)
        w, u, b = parameters
        layer.load_state_dict(
            {"weight_ih_l0": w.T, "weight_hh_l0": u.T, "bias_ih_l0": b, "bias_hh_l0": 0 * b}
        )
        parameters = list(layer.parameters())[:3]
    step, parameters = workload.step(xp), [each.requires_grad_() for each in parameters]

    def looped() -> Any:
        states = itertools.accumulate(x, lambda state, x_t: step(x_t, *state, *parameters), initial=start)
        return torch.stack([state[0] for state in states][1:])

    def compute() -> Sequence[Any]:
        states = layer(x)[0] if layer else looped()
        if not case.trains:
            return [states]
        cost = workload.cost(xp, x, states)
        return [cost, *(g.t() if layer else g for g in torch.autograd.grad(cost, parameters))]

    fused = "cuDNN" if device == "cuda" else "PyTorch's layer"
    return by_torch(fused if layer else "a PyTorch loop", compute, case.trains)


def jax_peer(case: Case) -> Contender:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest" if case.dtype == "float32" else "default")
    mean, logsumexp = lambda v: v.mean(-1, keepdims=True), lambda v: jax.nn.logsumexp(v, 0)
    workload, xp = case.workload, Module(jnp, sigmoid=jax.nn.sigmoid, mean=mean, logsumexp=logsumexp)

    def states(parameters: Any, x: Any) -> Any:
        def body(state: Any, x_t: Any) -> Any:
            state = workload.step(xp)(x_t, *state, *parameters)
            return state, state[0]

        return jax.lax.scan(body, list(map(jnp.asarray, workload.initial())), x)[1]

    f = jax.jit(
        jax.value_and_grad(lambda p, x: workload.cost(xp, x, states(p, x))) if case.trains else states
    )
    x, *parameters = map(jnp.asarray, workload.arguments(case.steps))
    return Contender(
        "jax.lax.scan",
        lambda: jax.tree.leaves(jax.block_until_ready(f(parameters, x))),
        np.asarray,
        jax.default_backend() == "gpu",
    )


def networks(case: Case) -> Iterator[Contender]:
    """The loss and gradients of one of the examples' convolutional networks. `hidden` is its filters."""
    is_1d = case.cell == "conv1d"
    example = runpy.run_path(
        str(REPOSITORY / "examples" / ("conv1d_signals.py" if is_1d else "conv3d_half.py"))
    )
    x, y = example["signals" if is_1d else "volumes"](case.batch, case.steps)
    x, loss = x.astype(case.dtype), "mse_loss" if is_1d else "cross_entropy"
    model = example["network"](case.steps, case.hidden)
    if importlib.util.find_spec("torch"):
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        twin = example["network"](case.steps, case.hidden, layers=torch.nn)
        model.load_state_dict(twin.state_dict())
        inputs, targets = torch.tensor(x, device=device), torch.tensor(y, device=device)
        twin.to(device, inputs.dtype)

        def compute() -> Sequence[Any]:
            cost = getattr(torch.nn.functional, loss)(twin(inputs), targets)
            return [cost, *torch.autograd.grad(cost, list(twin.parameters()))]

        yield by_torch("PyTorch", compute, trains=True)
    model = model if is_1d else model.half()
    variables = [T.tensor(shape=array.shape, dtype=array.dtype) for array in (x, y)]
    cost = getattr(nn, loss)(model(variables[0]), variables[1])
    f = se.function(variables, [cost, *se.grad(cost, model.parameters())], device="cuda")
    arguments = list(map(CudaBackend("cuda").resident, (x, y)))
    yield Contender("scanengine", lambda: f(*arguments), se.DeviceArray.get, True)


def contenders(case: Case, schedules: Sequence[str], has_peers: bool) -> Iterator[Contender]:
    if case.cell in NETWORKS:
        yield from networks(case)
        return
    peers = {"torch": torch_peer} | ({} if case.cell in ("lstm", "gru") else {"jax": jax_peer})
    present = [peer for module, peer in peers.items() if has_peers and importlib.util.find_spec(module)]
    yield from (peer(case) for peer in present or [on_the_cpu])
    yield from filter(None, (ours(case, None if each == "auto" else each) for each in schedules))


def best_seconds(run: Callable[[], object]) -> float:
    times, until = [], time.perf_counter() + 0.2
    while len(times) < 3 or time.perf_counter() < until:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def run_case(case: Case, schedules: Sequence[str], has_peers: bool, is_timed: bool) -> bool:
    """Print a line for each contender as it finishes. Returns whether all agreed."""
    expected, agrees = None, True
    for name, run, to_host, is_on_gpu in contenders(case, schedules, has_peers):
        results = [np.asarray(to_host(each), "float64") for each in run()]
        expected = expected or results
        pairs = zip(results, expected, strict=True)
        error = np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs])
        if not error <= TOLERANCES[case.dtype]:
            verdict, agrees = "DIFFERS", False
        elif is_timed and is_on_gpu:
            seconds = best_seconds(run)
            each = "" if case.cell in NETWORKS else f", {seconds / case.steps * 1e6:.2f} us a step"
            verdict = f"{seconds * 1e3:.3f} ms{each}"
        else:
            verdict = "not timed"
        print(f"  {name:<48}  error {error:7.1e}  {verdict}", flush=True)
    return agrees


def cases(options: argparse.Namespace) -> list[Case]:
    """Every cell comes up before any comes up again, so a run that is cut short has some of each."""
    found = []
    sizes = itertools.product(options.batch, options.hidden, options.dtype, (True, False), options.cells)
    for batch, hidden, dtype, trains, cell in sizes:
        if cell in NETWORKS:
            full = (100, 32, 1000) if cell == "conv1d" else (16, 32, 16)
            toy = (10, 2, 40) if cell == "conv1d" else (4, 3, 4)
            filters, samples, side = toy if options.toy else full
            found.append(Case(cell, filters, samples, NETWORKS[cell], True, side))
        elif cell not in ("garch", "hmm") or dtype == "float32":
            hidden, batch = 1 if cell == "garch" else hidden, 1 if cell == "hmm" else batch
            found.append(Case(cell, hidden, batch, dtype, trains, options.steps))
    return list(dict.fromkeys(found))


def parse() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return [int(each) for each in text.split(",")]

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cells", nargs="*", default=[*CELLS, *NETWORKS], metavar="CELL")
    parser.add_argument("--hidden", type=numbers, default=[256, 1024, 64, 512])
    parser.add_argument("--batch", type=numbers, default=[16, 1, 64])
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--dtype", type=lambda text: text.split(","), default=list(TOLERANCES))
    parser.add_argument("--schedules", type=lambda text: text.split(","), default=["auto", *SCHEDULES])
    parser.add_argument("--no-peers", action="store_true", help="compare with scanengine on the CPU instead")
    parser.add_argument("--toy", action="store_true", help="use small sizes, and time nothing")
    parser.add_argument("--most", type=int, help="run only the first so many cases")
    parser.add_argument("--limit", type=float, default=120, help="seconds for one case")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    if parser.parse_args().toy:
        parser.set_defaults(hidden=[16], batch=[2], steps=4)
    options = parser.parse_args()
    if unknown := set(options.cells) - {*CELLS, *NETWORKS}:
        parser.error(f"there is no cell {unknown.pop()!r}; the choices are {', '.join([*CELLS, *NETWORKS])}")
    return options


def main() -> int:
    options = parse()
    if options.case:
        case, is_timed = Case(*json.loads(options.case)), not (options.toy or IS_SIMULATED)
        return int(not run_case(case, options.schedules, not options.no_peers, is_timed))
    try:
        print(f"{open_device(0).name}, {open_device(0).compiler.version}")
    except RuntimeError as error:
        sys.exit(f"no GPU can be used: {error}")
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    planned, end, statuses = cases(options)[: options.most], time.monotonic() + options.seconds, []
    for case in itertools.takewhile(lambda _: time.monotonic() < end, planned):
        print(case, flush=True)
        command = [sys.executable, __file__, *sys.argv[1:], "--case", json.dumps(case)]
        try:
            statuses.append(
                subprocess.run(command, env=environment, timeout=options.limit, check=False).returncode
            )
        except subprocess.TimeoutExpired:
            print("  OUT OF TIME")
            statuses.append(1)
    print(f"{statuses.count(0)} of {len(statuses)} cases agreed; {len(planned) - len(statuses)} not started")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
