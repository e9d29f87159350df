"""Allocates result arrays. Large ones are aligned to cache lines and reuse freed blocks.

The first write to a fresh page costs several times as much as a kernel, and the C allocator
returns large freed blocks straight to the system. So we keep some, through NumPy's allocator hooks.
NumPy calls the hooks with the GIL held, which protects the cache.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy, memmove, memset, strcpy

from fastdl._core.arrays cimport MAX_DIMS
from fastdl._core.loops cimport CACHE_LINE, round_up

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
    # For a smaller output, switching allocators costs more than it saves.
    MIN_CACHED_BYTES = 32 << 10
    MAX_BLOCKS = 64
    # The size of a typical last-level CPU cache.
    STREAMING_BYTES = 32 << 20


cdef struct BlockHeader:  # Lies just before a block's data.
    void* start  # As the default allocator returned it.
    size_t capacity


cdef PyDataMemAllocator* default_allocator = &(
    <PyDataMem_Handler*>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, "mem_handler")
).allocator
cdef void* cached_blocks[MAX_BLOCKS]  # Oldest first.
cdef size_t cached_count = 0
cdef size_t cached_bytes = 0
cdef size_t byte_limit = 256 << 20


cdef inline BlockHeader* header_of(void* data) noexcept:
    return <BlockHeader*>data - 1


cdef inline size_t padded_size(size_t capacity) noexcept:
    """The bytes to allocate, with room for the header and for aligning the data."""
    return capacity + sizeof(BlockHeader) + CACHE_LINE


cdef void* remove_from_cache(size_t index) noexcept:
    global cached_count, cached_bytes
    cdef void* data = cached_blocks[index]
    cached_count -= 1
    cached_bytes -= header_of(data).capacity
    cdef size_t later_blocks = cached_count - index
    memmove(cached_blocks + index, cached_blocks + index + 1, later_blocks * sizeof(void*))
    return data


cdef void free_block(void* data) noexcept:
    cdef BlockHeader* header = header_of(data)
    default_allocator.free(default_allocator.ctx, header.start, padded_size(header.capacity))


cdef void shrink_cache(size_t max_blocks, size_t max_bytes) noexcept:
    while cached_count > max_blocks or cached_bytes > max_bytes:
        free_block(remove_from_cache(0))


cdef void* allocate(void* context, size_t size) noexcept:
    cdef size_t index, start
    cdef void* data
    for index in reversed(range(cached_count)):  # The newest is likeliest to be in a CPU cache.
        if size <= header_of(cached_blocks[index]).capacity <= size + size // 8:
            return remove_from_cache(index)
    start = <size_t>default_allocator.malloc(default_allocator.ctx, padded_size(size))
    if not start and cached_count:  # Memory is short, so give up the cache and try again.
        shrink_cache(0, 0)
        return allocate(context, size)
    if not start:
        return NULL
    data = <void*>round_up(start + sizeof(BlockHeader), CACHE_LINE)
    header_of(data)[0] = BlockHeader(<void*>start, size)
    return data


cdef void release(void* context, void* data, size_t size) noexcept:
    global cached_count, cached_bytes
    if not data:
        return
    size = header_of(data).capacity
    if not MIN_CACHED_BYTES <= size <= byte_limit:
        free_block(data)
        return
    shrink_cache(MAX_BLOCKS - 1, byte_limit - size)
    cached_blocks[cached_count] = data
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
    previous = PyDataMem_SetHandler(handler) if size >= MIN_CACHED_BYTES else None
    try:
        Py_INCREF(dtype)  # NumPy steals a reference.
        return <ndarray>PyArray_NewFromDescr(ndarray, dtype, ndim, shape, strides, NULL, 0, NULL)
    finally:
        if previous is not None:
            PyDataMem_SetHandler(previous)


cdef bint should_stream(size_t footprint) noexcept nogil:
    """Whether a kernel that touches this many bytes should write past the CPU's caches."""
    return footprint >= STREAMING_BYTES


def empty(cnp.npy_intp rows, cnp.npy_intp columns, cnp.dtype dtype not None, bint fortran=False):
    """An uninitialized matrix, in C order or Fortran order."""
    cdef cnp.npy_intp[2] shape = [rows, columns]
    cdef int[2] axes = [fortran, not fortran]
    return new_output(2, shape, axes, dtype)


def set_limit(size_t max_bytes):
    global byte_limit
    byte_limit = max_bytes
    shrink_cache(MAX_BLOCKS, max_bytes)


def clear():
    shrink_cache(0, 0)


def usage():
    """The bytes in the cache, and their limit."""
    return cached_bytes, byte_limit
