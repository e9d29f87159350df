from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t
from numpy cimport ndarray

from fastdl._core.views cimport View


# DLPack's struct of the same name. What it points at belongs to the tensor.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # In values.
    uint64_t byte_offset

ctypedef int (*Export)(object tensor, DLTensor* out) except -1


cdef class Exchange:
    cdef Export export
    cdef str describe(self, object tensor, View* view)
    cpdef ndarray view(self, object tensor)
