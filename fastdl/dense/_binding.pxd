cimport numpy as cnp
from numpy cimport ndarray

from fastdl.dense._loops cimport fdl_chain, fdl_layer


cdef class Binding:
    cdef fdl_chain chain
    cdef object network
    cdef cnp.dtype dtype
    cdef size_t rows
    # The arrays that `chain` points into.
    cdef list data_arrays, network_arrays

    cdef int bind_inputs(self, object X) except -1
    cdef int bind_sparse_inputs(self, object X) except -1
    cdef int bind_targets(self, object targets, object sample_weight) except -1
    cdef int bind_network(self, dict grads) except -1
    cdef int bind_layer(self, size_t k, dict params, dict statistics, dict grads) except -1
    cdef int bind_vector(self, size_t k, int param, dict params, str name, dict grads) except -1
    cdef ndarray packed(self, object value, str name, size_t k)
    cdef char* vector(self, dict lists, str name, size_t k) except NULL
    cdef char* hold(self, object array) except? NULL
