"""Finds another library's tensors where they lie, through DLPack's table of C functions.

That allocates nothing. Exporting a capsule for each tensor took a third of a small model's step.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uint32_t

from fastdl._core.arrays cimport MAX_DIMS

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_New(type, int, cnp.npy_intp*, int, cnp.npy_intp*, void*, int, int, void*)


cdef enum:
    DL_CPU = 1
    DL_FLOAT = 2

# The start of DLPack's DLPackExchangeAPI.
cdef struct Table:
    uint32_t major, minor
    void* previous_version
    void* owning_functions[3]
    Export export


cdef class Exchange:
    """Reads the instances of a tensor type, and of no other."""

    def __cinit__(self, tensor_type):
        capsule = tensor_type.__dlpack_c_exchange_api__
        cdef const Table* table = <const Table*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if table.major != 1 or not table.export:
            raise ImportError(f"fastdl reads DLPack 1, not {table.major}.{table.minor}")
        self.export = table.export

    cdef int read(self, object tensor, Exported* out) except -1:
        """Describes a tensor of floats that the loops can address, from its first value."""
        self.export(tensor, out)
        if not (out.device_type == DL_CPU and out.code == DL_FLOAT and out.bits in (32, 64)):
            raise TypeError("the kernels take float32 and float64 tensors on the CPU")
        if not out.data or out.ndim > MAX_DIMS:
            raise ValueError("the tensor has no memory, or too many dimensions")
        out.data += out.byte_offset
        if <size_t>out.data % (out.bits // 8):
            raise ValueError("the tensor is not aligned")
        return 0

    cpdef ndarray view(self, object tensor):
        """An array for use within one call: the tensor's storage can be swapped after it."""
        cdef Exported found
        cdef cnp.npy_intp shape[MAX_DIMS]
        cdef cnp.npy_intp strides[MAX_DIMS]
        cdef int k
        self.read(tensor, &found)
        for k in range(found.ndim):
            shape[k], strides[k] = found.shape[k], found.strides[k] * (found.bits // 8)
        cdef int typenum = cnp.NPY_FLOAT32 if found.bits == 32 else cnp.NPY_FLOAT64
        cdef ndarray array = PyArray_New(
            ndarray, found.ndim, shape, typenum, strides, found.data, 0,
            cnp.NPY_ARRAY_WRITEABLE, NULL,
        )
        cnp.set_array_base(array, tensor)
        return array
