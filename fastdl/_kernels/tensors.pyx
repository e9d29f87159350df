"""Works on another library's tensors where they lie, through DLPack."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t
from numpy cimport ndarray

from .arrays cimport MAX_DIMS, check_dtype, check_shape, precision_of, writable_floats
from .elementwise cimport Tensor, describe, forget, update
from .loops cimport FDL_FLOAT32, FDL_GRAD, FDL_OPERANDS, FDL_PARAM, FDL_STATE
from .overlap cimport WrittenSet
from .rules cimport Rule
from .scalars cimport non_negative

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_New(type, int, cnp.npy_intp*, int, cnp.npy_intp*, void*, int, int, void*)


cdef enum:
    DL_CPU = 1
    DL_FLOAT = 2

# DLPack's DLTensor.
cdef struct Exported:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # In values. NULL means C order.
    uint64_t byte_offset


cpdef ndarray view(object capsule):
    """The exported tensor as an array. `np.from_dlpack` refuses one that requires a gradient."""
    cdef const Exported* tensor = <const Exported*>PyCapsule_GetPointer(capsule, "dltensor")
    cdef cnp.npy_intp shape[MAX_DIMS]
    cdef cnp.npy_intp strides[MAX_DIMS]
    cdef int k
    if not (tensor.device_type == DL_CPU and tensor.code == DL_FLOAT and tensor.bits in (32, 64)):
        raise TypeError("the kernels take float32 and float64 tensors on the CPU")
    if not tensor.data or tensor.ndim > MAX_DIMS:
        raise ValueError("the tensor has no memory, or too many dimensions")
    for k in range(tensor.ndim):
        shape[k] = tensor.shape[k]
        strides[k] = tensor.strides[k] * (tensor.bits // 8) if tensor.strides else 0
    cdef ndarray array = PyArray_New(
        ndarray,
        tensor.ndim,
        shape,
        cnp.NPY_FLOAT32 if tensor.bits == 32 else cnp.NPY_FLOAT64,
        &strides[0] if tensor.strides else <cnp.npy_intp*>NULL,
        tensor.data + tensor.byte_offset,
        0,
        cnp.NPY_ARRAY_WRITEABLE,
        NULL,
    )
    cnp.set_array_base(array, capsule)
    return array


cdef inline double add_to(ndarray counter, double amount) noexcept:
    if precision_of(counter) == FDL_FLOAT32:
        (<float*>counter.data)[0] += <float>amount
        return (<float*>counter.data)[0]
    (<double*>counter.data)[0] += amount
    return (<double*>counter.data)[0]


def step_all(Rule rule not None, list entries not None, export, lr, weight_decay):
    """Updates many tensors as one job, or raises with nothing written.

    An entry is (param, grad, step, *state), with the state that the rule names. `step` is a number,
    or a tensor that counts the steps so far, which is then advanced.
    """
    cdef double rate = non_negative(lr, "lr"), decay = non_negative(weight_decay, "weight_decay")
    cdef Py_ssize_t count = len(entries), k, place, step, last_step = 0
    cdef PyObject* arrays[<int>FDL_OPERANDS]
    cdef list written = [], grads = [], counters = []
    cdef ndarray param, array
    cdef tuple entry
    cdef int operand
    cdef Tensor* tensors = <Tensor*>PyMem_Calloc(count, sizeof(Tensor))
    if not tensors:
        raise MemoryError
    try:
        for k in range(count):
            entry, place = entries[k], 3
            param, array = writable_floats(view(export(entry[0])), "param"), view(export(entry[1]))
            rule.check_eps(precision_of(param), "param")
            check_shape(array, "grad", param, "param")
            arrays[<int>FDL_PARAM], arrays[<int>FDL_GRAD] = <PyObject*>param, <PyObject*>array
            written.append(param)
            grads.append(array)
            for operand in range(FDL_STATE, FDL_OPERANDS):
                arrays[operand] = NULL
                if rule.state_names[operand - FDL_STATE] is not None:
                    array = writable_floats(view(export(entry[place])), "state")
                    check_shape(array, "state", param, "param")
                    check_dtype(array, "state", param, "param")
                    written.append(array)
                    arrays[operand], place = <PyObject*>array, place + 1
            describe(&tensors[k], arrays)
            step = entry[2] if type(entry[2]) is int else next_step(export(entry[2]), counters)
            if step == last_step:
                tensors[k].scalars = tensors[k - 1].scalars
            else:
                tensors[k].scalars, last_step = rule.scalars(rate, decay, step), step
        check_overlaps(written + counters, grads)
        update(tensors, count, rule.formula)
        for array in counters:
            add_to(array, 1)
    finally:
        forget(tensors, count)
        PyMem_Free(tensors)


cdef Py_ssize_t next_step(object capsule, list counters) except -1:
    cdef ndarray counter = writable_floats(view(capsule), "step")
    if cnp.PyArray_SIZE(counter) != 1 or not 0 <= add_to(counter, 0) < 2.0**62:
        raise ValueError("step must be one number, from 0")
    counters.append(counter)
    return <Py_ssize_t>add_to(counter, 0) + 1


cdef int check_overlaps(list written, list grads) except -1:
    cdef WrittenSet spans = WrittenSet(written, ("a parameter or its state",) * len(written))
    spans.check_own()
    for grad in grads:
        spans.check_read(<ndarray>grad, "a gradient", -1)
    return 0
