"""Arguments and results that stay on the GPU, and the memory pool."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.gpu import foreign
from scanengine.gpu.backend import CudaBackend
from scanengine.gpu.device import open_device
from scanengine.gpu.driver import driver
from scanengine.gpu.foreign import from_gpu
from scanengine.gpu.memory import memory_of
from scanengine.perform import from_capsule, to_capsule

pytestmark = pytest.mark.cuda

VALUES = np.arange(12, dtype="float32").reshape(3, 4)


def on_gpu(array):
    return CudaBackend("cuda").resident(array)


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


class Producer:
    def __init__(self, array, *, is_old=False):
        self.array, self.is_old, self.streams = array, is_old, []
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream, **options):
        if self.is_old and options:
            raise TypeError("an unexpected keyword")
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)


@pytest.fixture(scope="module")
def doubled():
    x = T.matrix("x")
    return se.function([x], 2 * x, device="cuda")


@pytest.mark.parametrize("wrap", [lambda x: x, Interface, Producer, lambda x: Producer(x, is_old=True)])
def test_an_argument_on_the_gpu_is_not_copied_and_keeps_the_result_there(doubled, wrap, monkeypatch):
    array = on_gpu(VALUES)
    assert from_gpu(wrap(array)).address == array.address
    with monkeypatch.context() as patch:
        patch.setattr(se.DeviceArray, "get", None)
        result = doubled(doubled(wrap(array)))
    assert isinstance(result, se.DeviceArray)
    np.testing.assert_array_equal(result.get(), 4 * VALUES)
    np.testing.assert_array_equal(array.get(), VALUES)
    assert type(doubled(VALUES)) is np.ndarray


def test_results_are_not_overwritten_while_another_library_holds_them(doubled):
    held = from_gpu(Producer(doubled(on_gpu(VALUES))))
    for _ in range(3):
        doubled(on_gpu(-VALUES))
    np.testing.assert_array_equal(held.get(), 2 * VALUES)


def test_strided_cast_and_empty_arguments(doubled):
    array = on_gpu(VALUES)
    flipped = Interface(array, shape=(4, 3), strides=(4, -16), data=(array.address + 32, True))
    np.testing.assert_array_equal(doubled(flipped).get(), 2 * VALUES[::-1].T)
    np.testing.assert_array_equal(doubled(Interface(array, strides=(0, 4))).get(), 2 * VALUES[[0, 0, 0]])
    shifted = on_gpu(np.frombuffer(b"x" + VALUES.tobytes(), "uint8"))
    misaligned = Interface(shifted, shape=(3, 4), typestr="<f4", data=(shifted.address + 1, False))
    np.testing.assert_array_equal(doubled(misaligned).get(), 2 * VALUES)
    np.testing.assert_array_equal(doubled(on_gpu(VALUES.astype("int16"))).get(), 2 * VALUES)
    assert doubled(Interface(on_gpu(VALUES[:0]))).shape == (0, 4)
    with pytest.raises(TypeError, match="float64 does not cast"):
        doubled(on_gpu(VALUES.astype("float64")))
    with pytest.raises(TypeError, match=r"`x`.*mask"):
        doubled(Interface(array, mask=array))
    with pytest.raises(se.ShapeError):
        doubled(on_gpu(VALUES[0]))


def test_indices_on_the_gpu_are_checked_and_other_devices_take_its_arrays():
    pick = se.jit(lambda x, at: x[at], device="cuda")
    np.testing.assert_array_equal(pick(VALUES, on_gpu(np.array([2, 0]))).get(), VALUES[[2, 0]])
    with pytest.raises(se.ShapeError, match="5"):
        pick(on_gpu(VALUES), on_gpu(np.array([2, 5])))
    np.testing.assert_array_equal(se.jit(lambda x: -x, device="reference")(on_gpu(VALUES)), -VALUES)


def test_a_producer_is_told_our_stream_or_has_its_own_waited_for(doubled, monkeypatch):
    producer, waited = Producer(on_gpu(VALUES)), []
    doubled(producer)
    assert producer.streams == [1]
    monkeypatch.setattr(driver()[1], "cuStreamSynchronize", lambda stream: waited.append(stream.value) or 0)
    for stream in (None, 1, 2, 4096):
        doubled(Interface(producer.array, stream=stream))
    assert waited == [2, 4096]
    with pytest.raises(TypeError, match="stream 0"):
        doubled(Interface(producer.array, stream=0))


def test_jit_imports_an_argument_once_and_copies_a_strided_one_once(monkeypatch):
    copies, gathered = [], foreign._gathered
    monkeypatch.setattr(foreign, "_gathered", lambda *given: copies.append(1) or gathered(*given))
    f = se.jit(lambda pair, scale: pair["a"] * scale + pair["b"].T, device="cuda")
    producer, strided = Producer(on_gpu(VALUES)), Interface(on_gpu(VALUES), shape=(4, 3), strides=(4, 16))
    for calls in (1, 2):
        np.testing.assert_array_equal(f({"b": strided, "a": producer}, scale=2).get(), 3 * VALUES)
        assert (len(producer.streams), len(copies)) == (calls, calls)


@pytest.mark.parametrize("protocol", [Producer, Interface])
def test_a_result_that_starts_inside_its_buffer_is_aligned_for_its_consumers(protocol):
    f = se.jit(lambda x: se.recur(lambda h, x_t: (h + x_t,) * 2, x[0] * 0, x)[1], device="cuda")
    result = f(on_gpu(np.ones((3, 30, 101), "float32")))
    first, second = (from_gpu(protocol(result)) for _ in range(2))
    assert first.address % 16 == 0 and first.address == second.address == result.address
    np.testing.assert_array_equal(first.get(), np.ones((3, 30, 101)).cumsum(0))


def test_a_consumer_may_ask_for_a_copy_or_forbid_one():
    whole = on_gpu(VALUES)
    array = from_gpu(Interface(whole, shape=(11,), data=(whole.address + 4, False)))
    assert from_capsule(array.__dlpack__(copy=False))[1] == whole.address + 4
    capsule = array.__dlpack__(copy=True, max_version=(1, 0))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(managed + 24).value == 2  # DLPACK_FLAG_BITMASK_IS_COPIED
    _owner, address, *_ = from_capsule(capsule)
    assert not whole.address <= address < whole.address + whole.nbytes
    copied = from_gpu(Interface(array, data=(address, False)))
    np.testing.assert_array_equal(copied.get(), VALUES.ravel()[1:])
    with pytest.raises(BufferError, match="only on its own GPU"):
        array.__dlpack__(dl_device=(2, 1))
    with pytest.raises(ValueError, match="stream must be"):
        array.__dlpack__(stream=-2)


def test_pycuda_arrays_go_in_and_results_come_out(doubled):
    from pycuda import gpuarray

    with open_device(0).current():
        result = doubled(gpuarray.to_gpu(VALUES))
        address = result.__cuda_array_interface__["data"][0]
        np.testing.assert_array_equal(gpuarray.GPUArray((3, 4), "float32", gpudata=address).get(), 2 * VALUES)
    np.testing.assert_array_equal(np.from_dlpack(result, device="cpu"), 2 * VALUES)
    with pytest.raises(TypeError, match=r"\.get\(\)"):
        np.asarray(result)


@pytest.mark.parametrize("is_versioned", [False, True])
def test_capsules_agree_with_numpys_and_release_their_owner(is_versioned):
    class Exported:
        def __dlpack__(self, **options):
            return to_capsule(self, VALUES.ctypes.data, (1, 0), 2, 32, VALUES.shape, is_versioned)

    exported = Exported()
    alive, view, unused = weakref.ref(exported), np.from_dlpack(exported), exported.__dlpack__()
    np.testing.assert_array_equal(view, VALUES)
    del exported, unused
    assert alive()
    del view
    assert not alive()
    part = VALUES[1:, ::2]
    capsule = part.__dlpack__(max_version=(1, 0) if is_versioned else None)
    assert from_capsule(capsule)[1:] == (part.ctypes.data, (2, 32, 1), (2, 2), [4, 2])


def test_dropped_memory_is_used_again(doubled, monkeypatch):
    array = on_gpu(VALUES)
    memory_of(open_device(0)).release()
    gc.collect()
    results = [doubled(array) for _ in range(6)]
    del results
    monkeypatch.setattr(open_device(0).cuda, "mem_alloc", None)
    assert len({each.address for each in [doubled(array) for _ in range(6)]}) == 6


def test_the_context_is_the_primary_one():
    device, primary, current = open_device(0), ctypes.c_void_p(), ctypes.c_void_p()
    device.library.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0)
    with device.current():
        device.library.cuCtxGetCurrent(ctypes.byref(current))
    device.library.cuDevicePrimaryCtxRelease_v2(0)
    assert current.value == primary.value


@pytest.mark.usefixtures("stand_in")
def test_running_out_of_memory_says_where_and_leaves_the_function_usable(run_python):
    source = """
n, x = T.scalar(dtype="int64"), T.vector()
f, g = se.function([n], T.arange(n) * 2, device="cuda"), se.function([x], x[:1] + 1, device="cuda")
for call in (lambda: f(10**7), lambda: g(np.zeros(10**7, "f"))):
    try:
        call()
    except MemoryError as error:
        print(error)
print(f(3))
"""
    printed = run_python(source, CUDASIM_MEMORY_MB="16")
    assert "80,000,000 bytes" in printed
    assert "no room for 40,000,000 more bytes" in printed
    assert printed.endswith("[0 2 4]\n")
