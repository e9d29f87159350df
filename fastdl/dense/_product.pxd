from numpy cimport ndarray

from fastdl.dense._loops cimport fdl_operand_format


cdef fdl_operand_format operand_format(object precision) except *
cdef ndarray new_scratch(size_t size)
cdef char* scratch_start(ndarray scratch) noexcept
