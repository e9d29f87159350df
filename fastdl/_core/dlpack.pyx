"""Finds the memory of another library's tensors, through DLPack's table of C functions.

The table allocates nothing. DLPack's other protocol makes a capsule for each tensor, which would
take a third of a small model's step.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uint32_t

from fastdl._core.loops cimport FDL_FLOAT32, FDL_FLOAT64, advance
from fastdl._core.views cimport MAX_DIMS, OTHER_PRECISION, array_over, value_count

cnp.import_array()


cdef enum:
    DL_CPU = 1
    DL_FLOAT = 2

# The first fields of DLPack's struct of the same name.
cdef struct DLPackExchangeAPI:
    uint32_t major, minor
    void* previous_version
    void* owning_functions[3]
    Export export


cdef class Exchange:
    """Describes the instances of one tensor type. It must not be given any other object."""

    def __cinit__(self, tensor_type):
        capsule = tensor_type.__dlpack_c_exchange_api__
        cdef const DLPackExchangeAPI* table = <const DLPackExchangeAPI*>PyCapsule_GetPointer(
            capsule, "dlpack_exchange_api"
        )
        if table.major != 1 or not table.export:
            raise ImportError(f"fastdl reads DLPack 1, not {table.major}.{table.minor}")
        self.export = table.export

    cdef str describe(self, object tensor, View* view):
        """Fills in `view` and returns None, or else says why it cannot: "is not on the CPU"."""
        cdef DLTensor exported
        try:
            self.export(tensor, &exported)
        except (BufferError, RuntimeError):  # This is how a library declines to export a tensor.
            return "cannot be described by DLPack"
        if exported.device_type != DL_CPU:
            return "is not on the CPU"
        if exported.ndim > MAX_DIMS:
            return f"has more than {MAX_DIMS} dimensions"
        view.data = advance(exported.data, exported.byte_offset)
        view.shape = <const Py_ssize_t*>exported.shape
        view.strides = <const Py_ssize_t*>exported.strides
        view.ndim = exported.ndim
        view.itemsize = view.stride_unit = max(exported.bits * exported.lanes // 8, 1)
        view.precision = OTHER_PRECISION
        if exported.code == DL_FLOAT and exported.bits == 32:
            view.precision = FDL_FLOAT32
        elif exported.code == DL_FLOAT and exported.bits == 64:
            view.precision = FDL_FLOAT64
        if not view.data and value_count(view):
            return "has no memory"
        return None

    cpdef ndarray view(self, object tensor):
        """An array over a float32 or float64 tensor's memory, which may be unaligned.

        Use it only within one call, because the tensor's storage can be swapped afterwards.
        """
        cdef View found
        problem = self.describe(tensor, &found)
        if problem is not None:
            raise ValueError(f"the tensor {problem}")
        if found.precision == OTHER_PRECISION:
            raise TypeError("the kernels take only float32 and float64 tensors")
        cdef int typenum = cnp.NPY_FLOAT32 if found.precision == FDL_FLOAT32 else cnp.NPY_FLOAT64
        cdef ndarray array = array_over(&found, typenum)
        cnp.set_array_base(array, tensor)
        return array
