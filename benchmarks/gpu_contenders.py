"""Who runs a case of ``benchmarks/gpu.py``: scanengine, and cuDNN, JAX or PyTorch."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import runpy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu_cells import Cell
from benchmarks.workloads.workload import Module
from scanengine import nn
from scanengine.gpu.backend import CudaBackend
from scanengine.gpu.schedules import only

SCHEDULES = ("rows", "cooperative", "launches")
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


class Contender(NamedTuple):
    name: str
    run: Callable[[], Sequence[Any]]
    """Returns when the results are ready."""
    to_host: Callable[[Any], Any]
    is_on_gpu: bool

    def results(self) -> list[np.ndarray]:
        return [np.asarray(self.to_host(each), "float64") for each in self.run()]


class Field(NamedTuple):
    reference: Contender
    """The peer in float32 or wider, so that an error in float16 is one contender's own."""
    peer: Contender
    ours: list[Contender]


def for_cell(cell: Cell, steps: int, schedules: Sequence[str], *, trains: bool, has_peers: bool) -> Field:
    """Where its library is missing, the peer is scanengine on the CPU."""
    library, peer = ("torch", _fused_layer) if cell.name in ("lstm", "gru") else ("jax", _jax_scan)
    if not (has_peers and importlib.util.find_spec(library)):
        peer = _on_the_cpu
    arrays = cell.arguments(steps)
    reference = other = peer(cell, arrays, trains)
    if cell.dtype == "float16":
        reference = peer(cell._replace(dtype="float32"), [x.astype("float32") for x in arrays], trains)
    return Field(reference, other, [x for each in schedules if (x := _ours(cell, arrays, trains, each))])


def _ours(cell: Cell, arrays: Sequence[np.ndarray], trains: bool, schedule: str) -> Contender | None:
    """None if the loops cannot take `schedule`."""
    f, arguments = cell.function("cuda", trains=trains), list(map(CudaBackend("cuda").resident, arrays))
    with contextlib.nullcontext() if schedule == "auto" else only(schedule):
        taken = dict.fromkeys(re.findall(rf"\): ({'|'.join(SCHEDULES)}): ", f.explain(*arguments)))
    if schedule != "auto" and list(taken) != [schedule]:
        return None
    name = f"its choice, {' and '.join(taken)}" if schedule == "auto" else schedule
    return Contender(f"scanengine: {name}", lambda: f(*arguments), se.DeviceArray.get, True)


def _on_the_cpu(cell: Cell, arrays: Sequence[np.ndarray], trains: bool) -> Contender:
    f = cell.function("cpu", trains=trains)
    return Contender("scanengine on the CPU", lambda: f(*arrays), np.asarray, False)


def _torch_device() -> str:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return "cuda" if torch.cuda.is_available() else "cpu"


def _by_torch(name: str, compute: Callable[[], Sequence[Any]], trains: bool) -> Contender:
    import torch

    is_on_gpu = torch.cuda.is_available()

    def run() -> Sequence[Any]:
        with torch.set_grad_enabled(trains):
            results = compute()
        if is_on_gpu:
            torch.cuda.synchronize()
        return results

    return Contender(name, run, lambda tensor: tensor.detach().cpu().numpy(), is_on_gpu)


def _fused_layer(cell: Cell, arrays: Sequence[np.ndarray], trains: bool) -> Contender:
    import torch

    device = _torch_device()
    x, w, u, b = (torch.tensor(array, device=device) for array in arrays)
    layer = getattr(torch.nn, cell.name.upper())(cell.hidden, cell.hidden, device=device, dtype=x.dtype)
    layer.load_state_dict({"weight_ih_l0": w.T, "weight_hh_l0": u.T, "bias_ih_l0": b, "bias_hh_l0": 0 * b})
    layer.train(trains)  # or cuDNN would also store what a backward pass needs

    def compute() -> Sequence[Any]:
        outputs = layer(x)[0]
        if not trains:
            return [outputs]
        cost = cell.cost(torch, x, outputs)
        return [cost, *(each.t() for each in torch.autograd.grad(cost, list(layer.parameters())[:3]))]

    return _by_torch("cuDNN" if device == "cuda" else "PyTorch's layer", compute, trains)


def _jax_scan(cell: Cell, arrays: Sequence[np.ndarray], trains: bool) -> Contender:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", cell.dtype == "float64")

    def scan(step: Callable[..., Any], *rest: Any) -> Any:
        narrowed = partial(jax.tree.map, lambda x: x.astype(cell.dtype))
        return jax.lax.scan(lambda state, x: narrowed(step(state, x)), *rest)

    xp = Module(
        jnp,
        scan=scan,
        # In float32 at least, as JAX's layer norms are: in float16 their gradient overflows.
        mean=lambda v: v.mean(-1, jnp.promote_types(v.dtype, "float32"), keepdims=True),
        logsumexp=lambda v: jax.nn.logsumexp(v, 0),
        **{name: getattr(jax.nn, name) for name in ("sigmoid", "softplus")},
    )

    def compute(*arguments: Any) -> Any:
        with jax.default_matmul_precision("default" if cell.dtype == "float16" else "highest"):
            outputs = cell.outputs(xp, *arguments)
        return cell.cost(xp, arguments[0], outputs) if trains else outputs

    f = jax.jit(jax.value_and_grad(compute, tuple(cell.trained())) if trains else compute)
    arguments = list(map(jnp.asarray, arrays))
    return Contender(
        "jax.lax.scan",
        lambda: jax.tree.leaves(jax.block_until_ready(f(*arguments))),
        np.asarray,
        jax.default_backend() == "gpu",
    )


def for_network(network: Cell, side: int, *, has_peers: bool) -> Field:
    """The loss and gradients of one of the examples' convolutional networks. `hidden` is its filters."""
    file, data, loss = {
        "conv1d": ("conv1d_signals.py", "signals", "mse_loss"),
        "conv3d": ("conv3d_half.py", "volumes", "cross_entropy"),
    }[network.name]
    example = runpy.run_path(str(EXAMPLES / file))
    nn.manual_seed(0)
    x, y = example[data](network.batch, side)
    x, model = x.astype(network.dtype), example["network"](side, network.hidden)
    model = model.half() if network.dtype == "float16" else model

    def ours(device: str) -> se.Function:
        variables = [T.tensor(shape=array.shape, dtype=array.dtype) for array in (x, y)]
        cost = getattr(nn, loss)(model(variables[0]), variables[1])
        return se.function(variables, [cost, *se.grad(cost, model.parameters())], device=device)

    def twin(dtype: str) -> Contender:
        import torch

        device, copy = _torch_device(), example["network"](side, network.hidden, layers=torch.nn)
        copy.load_state_dict({name: torch.tensor(each) for name, each in model.state_dict().items()})
        inputs, targets = torch.tensor(x.astype(dtype), device=device), torch.tensor(y, device=device)
        copy.to(device, inputs.dtype)

        def compute() -> Sequence[Any]:
            cost = getattr(torch.nn.functional, loss)(copy(inputs), targets)
            return [cost, *torch.autograd.grad(cost, list(copy.parameters()))]

        return _by_torch("PyTorch", compute, trains=True)

    if has_peers and importlib.util.find_spec("torch"):
        reference, peer = twin("float32"), twin(network.dtype)
    else:
        on_host = ours("cpu")
        reference = peer = Contender("scanengine on the CPU", lambda: on_host(x, y), np.asarray, False)
    f, arguments = ours("cuda"), list(map(CudaBackend("cuda").resident, (x, y)))
    return Field(reference, peer, [Contender("scanengine", lambda: f(*arguments), se.DeviceArray.get, True)])
