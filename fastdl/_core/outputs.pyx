"""Allocates results: aligned to cache lines, and from recently freed blocks where they are large.

The first write to a fresh page costs several times what a kernel does, and the C allocator hands
large freed blocks straight back to the system. NumPy calls the hooks below with the GIL held.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy, memmove, memset, strcpy

from fastdl._core.arrays cimport MAX_DIMS
from fastdl._core.loops cimport CACHE_LINE

cnp.import_array()

ALIGNMENT = CACHE_LINE


cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
        void* (*realloc)(void*, void*, size_t) noexcept
        void (*free)(void*, void*, size_t) noexcept

    ctypedef struct PyDataMem_Handler:
        char* name
        int version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)
    void* PyDataMem_DefaultHandler
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, const cnp.npy_intp*, const cnp.npy_intp*, void*, int, void*
    )


cdef enum:
    # Below this, a kernel is too short to repay switching allocators for its output.
    HOOKED_BYTES = 32 << 10
    MAX_BLOCKS = 64
    # Arrays that together outgrow a common last-level cache leave no room for their output.
    STREAMING_BYTES = 32 << 20


cdef struct Header:  # Lies just before a block's data.
    void* start
    size_t capacity


cdef PyDataMemAllocator* system = &(
    <PyDataMem_Handler*>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, "mem_handler")
).allocator
cdef void* cached[MAX_BLOCKS]  # Oldest first.
cdef size_t cached_count = 0, cached_bytes = 0, byte_limit = 256 << 20


cdef inline Header* header_of(void* data) noexcept:
    return <Header*>data - 1


cdef void* withdraw(size_t index) noexcept:
    global cached_count, cached_bytes
    cdef void* data = cached[index]
    cached_count -= 1
    cached_bytes -= header_of(data).capacity
    memmove(cached + index, cached + index + 1, (cached_count - index) * sizeof(void*))
    return data


cdef void give_back(void* data) noexcept:
    cdef Header* header = header_of(data)
    system.free(system.ctx, header.start, header.capacity + CACHE_LINE + sizeof(Header))


cdef void shrink_to(size_t blocks, size_t size) noexcept:
    while cached_count > blocks or cached_bytes > size:
        give_back(withdraw(0))


cdef void* allocate(void* context, size_t size) noexcept:
    cdef size_t index, start
    cdef void* data
    for index in reversed(range(cached_count)):  # The newest is likeliest to be in a CPU cache.
        if size <= header_of(cached[index]).capacity <= size + size // 8:
            return withdraw(index)
    start = <size_t>system.malloc(system.ctx, size + CACHE_LINE + sizeof(Header))
    if not start and cached_count:
        shrink_to(0, 0)
        return allocate(context, size)
    if not start:
        return NULL
    data = <void*>((start + sizeof(Header) + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
    header_of(data)[0] = Header(<void*>start, size)
    return data


cdef void release(void* context, void* data, size_t size) noexcept:
    global cached_count, cached_bytes
    if not data:
        return
    size = header_of(data).capacity
    if not HOOKED_BYTES <= size <= byte_limit:
        give_back(data)
        return
    shrink_to(MAX_BLOCKS - 1, byte_limit - size)
    cached[cached_count] = data
    cached_count += 1
    cached_bytes += size


cdef void* allocate_zeros(void* context, size_t count, size_t itemsize) noexcept:
    cdef void* data = allocate(context, count * itemsize)
    return memset(data, 0, count * itemsize) if data else NULL


cdef void* reallocate(void* context, void* old, size_t size) noexcept:
    cdef void* data = allocate(context, size)
    if data and old:
        memcpy(data, old, min(size, header_of(old).capacity))
        release(context, old, 0)
    return data


cdef PyDataMem_Handler hooks
strcpy(hooks.name, "fastdl")
hooks.version = 1
hooks.allocator = PyDataMemAllocator(NULL, allocate, allocate_zeros, reallocate, release)
cdef object handler = PyCapsule_New(&hooks, "mem_handler", NULL)


cdef ndarray new_output(int ndim, const cnp.npy_intp* shape, const int* axes, cnp.dtype dtype):
    """An uninitialized array whose axes lie in memory in the order `axes`."""
    cdef cnp.npy_intp strides[MAX_DIMS]
    cdef size_t size = dtype.itemsize
    cdef int k
    for k in reversed(range(ndim)):
        strides[axes[k]] = size
        size *= shape[axes[k]]  # NumPy refuses a shape that makes this overflow.
    previous = PyDataMem_SetHandler(handler) if size >= HOOKED_BYTES else None
    try:
        Py_INCREF(dtype)  # NumPy steals a reference.
        return <ndarray>PyArray_NewFromDescr(ndarray, dtype, ndim, shape, strides, NULL, 0, NULL)
    finally:
        if previous is not None:
            PyDataMem_SetHandler(previous)


cdef bint should_stream(size_t footprint) noexcept nogil:
    return footprint >= STREAMING_BYTES


def empty(cnp.npy_intp rows, cnp.npy_intp columns, cnp.dtype dtype not None, bint fortran=False):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    cdef int[2] axes = [fortran, not fortran]
    return new_output(2, shape, axes, dtype)


def set_limit(size_t max_bytes):
    global byte_limit
    byte_limit = max_bytes
    shrink_to(MAX_BLOCKS, max_bytes)


def clear():
    shrink_to(0, 0)


def usage():
    """The bytes held, and their limit."""
    return cached_bytes, byte_limit
