"""Calls on a given stream, the order between streams, and graphs that are kept.

The stand-in does all work at once, so these ask it what a GPU would have been made to wait for.
"""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.gpu.device import open_device
from scanengine.gpu.foreign import from_gpu
from scanengine.gpu.memory import memory_of
from scanengine.gpu.schedules import only
from scanengine.gpu.streams import LEGACY, on_stream
from scanengine.perform import from_capsule
from scanengine.torch import wrap
from tests.gpu.test_arrays import VALUES, Interface, Producer, on_gpu

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("stand_in")]


def new_stream():
    device, stream, non_blocking = open_device(0), ctypes.c_void_p(), 1
    with device.current():
        assert device.library.cuStreamCreate(ctypes.byref(stream), non_blocking) == 0
    return stream.value


def ask(question, *numbers):
    return ctypes.CDLL("libcuda.so.1")[f"cudasim{question}"](*map(ctypes.c_uint64, numbers))


def follows(later, earlier):
    """Whether the next work of `later` would wait for all that `earlier` has been given."""
    return bool(ask("Follows", later, earlier, ask("WorkCount", earlier)))


def read_on(stream):
    """Stands for a consumer's kernel."""
    device, scratch = open_device(0), on_gpu(VALUES)
    with device.current():
        device.library.cuMemsetD8Async(*map(ctypes.c_uint64, (scratch.address, 0, 1, stream)))


def summing(xs):
    return se.recur(lambda h, x: (h + x,) * 2, xs[0] * 0, xs)[1]


@pytest.fixture(scope="module")
def doubled():
    return se.jit(lambda x: 2 * x, device="cuda")


@pytest.mark.parametrize("schedule", [None, "launches"])
def test_a_call_on_a_given_stream_puts_all_its_work_there_and_does_not_wait(schedule):
    f, stream = se.jit(summing, device="cuda"), new_stream()
    strided = Interface(on_gpu(np.ones((3, 70), "float32")), shape=(70, 3), strides=(4, 280))
    with only(schedule) if schedule else contextlib.nullcontext():
        f(strided)
    f(strided)
    before = [ask("WaitCount"), ask("ContextWaitCount"), ask("WorkCount", LEGACY)]
    with on_stream(0, stream):
        result = f(strided)
    assert [ask("WaitCount"), ask("ContextWaitCount"), ask("WorkCount", LEGACY)] == before
    assert ask("WorkCount", stream) > 0 and not follows(LEGACY, stream)
    np.testing.assert_array_equal(result.get(), np.ones((70, 3)).cumsum(0))
    assert follows(LEGACY, stream)


def test_other_calls_still_wait(doubled):
    array, stream = on_gpu(VALUES), new_stream()
    with on_stream(0, LEGACY):
        doubled(array)
    assert not follows(stream, LEGACY)
    with on_stream(1, stream):  # which is another GPU's
        doubled(array)
    assert follows(stream, LEGACY) and ask("WorkCount", stream) == 0


def test_the_hosts_reads_and_writes_go_by_the_given_stream():
    total, stream = se.shared(np.float32(0)), new_stream()
    limit = T.scalar("limit")
    counts = se.scan(lambda h: (h + 1, se.until(h >= limit)), outputs_info=[np.float32(0)], n_steps=1000)[0]
    f = se.function([limit], counts, updates=[(total, total + counts.sum())], device="cuda")
    f.explain(1)
    before = ask("WorkCount", LEGACY)
    with on_stream(0, stream):
        assert f(299).tolist() == list(range(1, 301))
    assert ask("WorkCount", LEGACY) == before
    assert total.get_value() == 300 * 301 / 2


def test_a_guard_is_reported_by_the_call_that_it_stops():
    pick = se.jit(lambda x: x[x[0, 1].astype("int64") * 5], device="cuda")
    with on_stream(0, new_stream()), pytest.raises(se.ShapeError, match="5"):
        pick(on_gpu(VALUES))


def test_a_stream_that_takes_over_follows_the_last_even_if_that_is_gone(doubled):
    array, device = on_gpu(VALUES), open_device(0)
    first, second = new_stream(), new_stream()
    for earlier, later in [(LEGACY, first), (first, second)]:
        with on_stream(0, earlier):
            doubled(array)
        assert not follows(later, earlier)
        with on_stream(0, later):
            doubled(array)
        assert follows(later, earlier)
    with device.current():
        assert device.library.cuStreamDestroy_v2(ctypes.c_void_p(second)) == 0
    doubled(array)
    assert follows(LEGACY, second)


def test_a_call_on_another_stream_waits_for_the_calls_in_progress(doubled):
    array, stream = on_gpu(VALUES), new_stream()
    doubled(array)

    def call(on):
        with on_stream(0, on):
            doubled(array)

    same, other = (threading.Thread(target=call, args=[on]) for on in (LEGACY, stream))
    with memory_of(open_device(0)).working():
        other.start(), same.start()
        same.join()
        other.join(0.3)
        assert other.is_alive() and ask("WorkCount", stream) == 0
    other.join()
    assert follows(stream, LEGACY)


def test_producers_and_consumers_are_ordered_with_the_given_stream(doubled):
    producer, stream, consumer = Producer(on_gpu(VALUES)), new_stream(), new_stream()
    with on_stream(0, stream):
        result = doubled(producer)
    assert producer.streams == [stream]
    assert result.__cuda_array_interface__["stream"] == stream
    result.__dlpack__(stream=-1)
    assert not follows(consumer, stream)
    result.__dlpack__(stream=consumer)
    assert follows(consumer, stream)
    assert doubled(producer).__cuda_array_interface__["stream"] is None


@pytest.mark.parametrize("export", ["its stream", "-1", "interface"])
def test_memory_is_not_used_again_under_a_reader_on_another_stream(export):
    f, array, reader = se.jit(lambda x: 2 * x, device="cuda"), on_gpu(VALUES), new_stream()
    result = f(array)
    address = result.address
    stream = {"its stream": reader, "-1": -1}.get(export)
    held = from_capsule(result.__dlpack__(stream=stream)) if stream else Interface(result)
    read_on(reader)
    del result, held
    assert not follows(LEGACY, reader)
    assert f(array).address == address
    assert follows(LEGACY, reader)


@pytest.mark.parametrize("is_default", [True, False])
def test_a_reader_on_the_calls_own_stream_costs_no_wait(doubled, is_default):
    array, stream = on_gpu(VALUES), 1 if is_default else new_stream()
    with on_stream(0, stream):
        doubled(array)
        before = ask("ContextWaitCount")
        addresses = {from_capsule(doubled(array).__dlpack__(stream=stream))[1] for _ in range(5)}
    assert (len(addresses), ask("ContextWaitCount")) == (1, before)


def test_memory_that_is_held_back_is_bounded(run_python):
    source = """
from tests.gpu.test_streams import ask, memory_of, on_gpu, open_device
for array in [on_gpu(np.zeros(1 << 20, "uint8")) for _ in range(6)]:
    array.__dlpack__(stream=-1)
del array
print(ask("ContextWaitCount"), len(memory_of(open_device(0))._held))
"""
    assert run_python(source, CUDASIM_MEMORY_MB="16").split() == ["2", "0"]


def test_a_graph_is_kept_until_an_argument_of_its_kernels_changes():
    f, arrays = se.jit(summing, device="cuda"), [on_gpu(np.full((70, 3), n, "float32")) for n in range(6)]

    def graphs_made(*numbers):
        before = ask("GraphCount")
        for n in numbers:
            with only("launches"):
                np.testing.assert_array_equal(f(arrays[n]).get(), np.full((70, 3), n).cumsum(0))
        return ask("GraphCount") - before

    assert [graphs_made(1, 1, 1), graphs_made(2, 1, 2, 1), graphs_made(3, 4, 5, 1), graphs_made(2)] == [
        1,
        1,
        3,
        1,
    ]
    longer = np.ones((90, 3), "float32")
    np.testing.assert_array_equal(f(longer), longer.cumsum(0))


@pytest.fixture
def cuda_torch(monkeypatch):
    """PyTorch, with its CUDA side replaced as far as `wrap` uses it. Its current device starts as another."""
    torch = pytest.importorskip("torch")
    state = SimpleNamespace(device=None, cuda_stream=new_stream(), is_capturing=False, torch=torch)

    class OnGpu(torch.Tensor):
        device, is_cuda = "cuda:0", True
        detach = resolve_neg = lambda self: self

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            if state.device != 0:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return self.producer.__dlpack__(**options)

    @contextlib.contextmanager
    def device(ordinal):
        before, state.device = state.device, ordinal
        yield
        state.device = before

    def from_dlpack(capsule):
        state.imported = _, state.address, _, shape, _ = from_capsule(capsule)
        return torch.zeros(shape)

    def tensor(array):
        made = torch.from_numpy(array).as_subclass(OnGpu)
        made.producer = Producer(on_gpu(array))
        return made

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: state)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    state.tensor = tensor
    return state


def test_a_tensor_is_exported_with_its_own_device_current(cuda_torch, doubled):
    np.testing.assert_array_equal(doubled(cuda_torch.tensor(VALUES)).get(), 2 * VALUES)
    assert cuda_torch.device is None


def test_any_other_producer_finds_its_context_current(doubled):
    class Fussy(Producer):
        def __dlpack__(self, **options):
            assert open_device(0).library.cuCtxGetDevice(ctypes.byref(ctypes.c_int())) == 0
            return super().__dlpack__(**options)

    np.testing.assert_array_equal(doubled(Fussy(on_gpu(VALUES))).get(), 2 * VALUES)


def test_wrap_works_on_pytorchs_current_stream_and_returns_early(cuda_torch):
    f, x, stream = wrap(summing), cuda_torch.tensor(VALUES[:, :3].copy()), cuda_torch.cuda_stream
    f(x)
    before = [ask("WaitCount"), ask("ContextWaitCount"), ask("WorkCount", LEGACY)]
    assert f(x).shape == (3, 3)
    assert [ask("WaitCount"), ask("ContextWaitCount"), ask("WorkCount", LEGACY)] == before
    assert x.producer.streams == [stream, stream] and not follows(LEGACY, stream)
    result = from_gpu(Interface(x.producer.array, data=(cuda_torch.address, False)))
    np.testing.assert_array_equal(result.get(), VALUES[:, :3].cumsum(0))
    cuda_torch.is_capturing = True
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        f(x)
