"""Real GPU arrays of PyTorch, CuPy and JAX go in and come out. Each test needs its library and a GPU."""

import os

import numpy as np
import pytest

import scanengine as se
from scanengine.gpu.driver import count_devices
from scanengine.torch import wrap
from tests.pytorch.test_wrap import elman, elman_in_pytorch, leaves

pytestmark = pytest.mark.cuda

ROWS = np.random.default_rng(0).integers(-9, 9, (5, 30, 101)).astype("float32")
"""A row is not a multiple of 16 bytes, so the result starts unaligned in its buffer."""


def library(name):
    if os.environ.get("CUDASIM") == "1":
        pytest.skip("the CUDA runtime cannot run on the stand-in driver")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip(name)


@pytest.fixture
def torch():
    torch = library("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


def running_sum(xs):
    return se.recur(lambda h, x: (h + x,) * 2, xs[0] * 0, xs)[1]


def check_round_trip(to_gpu, from_dlpack, to_host, device="cuda"):
    f, x = se.jit(running_sum, device=device), to_gpu(ROWS)
    for given, expected in [(x, ROWS), (x[:, ::2, 1:], ROWS[:, ::2, 1:])]:
        result = f(given)
        assert isinstance(result, se.DeviceArray)
        np.testing.assert_array_equal(to_host(from_dlpack(result) + 1), expected.cumsum(0) + 1)


def test_pytorch_tensors_go_in_and_out(torch):
    check_round_trip(lambda x: torch.from_numpy(x).cuda(), torch.from_dlpack, lambda y: y.cpu().numpy())


def test_pytorch_tensors_on_a_gpu_that_is_not_current(torch):
    if count_devices() < 2:
        pytest.skip("needs two GPUs")
    check_round_trip(
        lambda x: torch.from_numpy(x).to("cuda:1"), torch.from_dlpack, lambda y: y.cpu().numpy(), "cuda:1"
    )


@pytest.mark.parametrize("protocol", ["from_dlpack", "asarray"])
def test_cupy_arrays_go_in_and_out(protocol):
    cupy = library("cupy")
    check_round_trip(cupy.asarray, getattr(cupy, protocol), cupy.asnumpy)
    with cupy.cuda.Stream(non_blocking=True):
        check_round_trip(cupy.asarray, getattr(cupy, protocol), cupy.asnumpy)


def test_jax_arrays_go_in_and_out():
    jax = library("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    check_round_trip(jax.numpy.asarray, jax.numpy.from_dlpack, np.asarray)


@pytest.mark.parametrize("is_default", [True, False], ids=["default stream", "side stream"])
def test_pytorch_trains_through_a_wrapped_function(torch, is_default):
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        x, h, w, u = given = [each.cuda() for each in leaves(torch, (5, 2, 3), (2, 4), (3, 4), (4, 4))]
        both = wrap(elman)(x, h, {"w": w, "u": u}), elman_in_pytorch(torch, x, h, {"w": w, "u": u})
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(torch.autograd.grad(y["every"].sum(), given) for y in both))


def test_a_slow_pytorch_reader_keeps_its_values_after_dropping_a_result(torch):
    f, x, side = se.jit(lambda x: 2 * x, device="cuda"), torch.ones(1000, device="cuda"), torch.cuda.Stream()
    other = -x
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        result = torch.from_dlpack(f(x))
        torch.cuda._sleep(10**8)
        total = result.sum()
    del result
    f(other)
    side.synchronize()
    assert total.item() == 2000
