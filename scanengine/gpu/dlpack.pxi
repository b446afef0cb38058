# DLPack capsules, as dlpack.h and the array API standard describe them.

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cdef enum:
    IS_COPIED = 2  # a flag

cdef struct Tensor:
    void* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; null if row-major
    uint64_t byte_offset

ctypedef void (*tensor_deleter)(void*) noexcept nogil

cdef struct Managed:
    Tensor tensor
    void* context
    tensor_deleter deleter

cdef struct Versioned:
    uint32_t major, minor
    void* context
    tensor_deleter deleter
    uint64_t flags
    Tensor tensor


cdef void drop_export(void* managed, void* owner) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>owner)
    free(managed)


cdef void delete_managed(void* managed) noexcept nogil:
    drop_export(managed, (<Managed*>managed).context)


cdef void delete_versioned(void* managed) noexcept nogil:
    drop_export(managed, (<Versioned*>managed).context)


cdef void delete_unused(object capsule) noexcept:
    """A consumer renames the capsule, and then calls the deleter itself."""
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_managed(PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(PyCapsule_GetPointer(capsule, "dltensor_versioned"))


def to_capsule(owner, uintptr_t address, tuple device, int code, int bits, tuple shape, bint is_versioned,
               bint is_copied=False):
    """Describe a row-major array, and keep `owner` alive until the consumer is done with it."""
    cdef int axis, ndim = len(shape)
    cdef Versioned* memory = <Versioned*>zeroed(1, sizeof(Versioned) + 2 * ndim * sizeof(int64_t))
    cdef int64_t* sizes = <int64_t*>(memory + 1)
    cdef Tensor tensor = Tensor(
        <void*>address, device[0], device[1], ndim, code, bits, 1, sizes, sizes + ndim, 0)
    for axis in reversed(range(ndim)):
        tensor.shape[axis] = shape[axis]
        tensor.strides[axis] = 1 if axis == ndim - 1 else tensor.strides[axis + 1] * tensor.shape[axis + 1]
    Py_INCREF(owner)
    if is_versioned:
        memory[0] = Versioned(1, 0, <void*>owner, delete_versioned, IS_COPIED * is_copied, tensor)
        return PyCapsule_New(memory, "dltensor_versioned", delete_unused)
    (<Managed*>memory)[0] = Managed(tensor, <void*>owner, delete_managed)
    return PyCapsule_New(memory, "dltensor", delete_unused)


cdef class Imported:
    """Keeps another library's array alive."""

    cdef void* managed
    cdef tensor_deleter deleter

    def __dealloc__(self):
        if self.deleter != NULL:
            self.deleter(self.managed)


def from_capsule(capsule):
    """The owner, address, type (code, bits, lanes), shape and strides of the array in `capsule`."""
    cdef Imported owner = Imported()
    cdef Versioned* versioned
    cdef Tensor* tensor
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        owner.managed = versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise BufferError(f"DLPack version {versioned.major} is not known")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        tensor, owner.deleter = &versioned.tensor, versioned.deleter
    else:
        owner.managed = PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        tensor, owner.deleter = <Tensor*>owner.managed, (<Managed*>owner.managed).deleter
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    strides = None if tensor.strides == NULL else [tensor.strides[axis] for axis in range(tensor.ndim)]
    address = <uintptr_t>tensor.data + tensor.byte_offset
    return owner, address, (tensor.code, tensor.bits, tensor.lanes), shape, strides
