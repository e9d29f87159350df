"""An optimizer's step on another library's tensors, which are looked at afresh each time."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from numpy cimport ndarray

from fastdl._core.arrays cimport check_shape, writable_floats
from fastdl._core.dlpack cimport Exchange, Exported
from fastdl._core.loops cimport FDL_FLOAT32, FDL_FLOAT64
from fastdl._core.overlap cimport Span, any_overlap, span_of
from fastdl._core.scalars cimport check_non_negative
from fastdl.optim._elementwise cimport Tensor, checked_state, describe, forget, update
from fastdl.optim._loops cimport FDL_GRAD, FDL_OPERANDS, FDL_PARAM, FDL_STATE
from fastdl.optim._rules cimport Rule

cnp.import_array()


cdef struct Counter:
    char* data
    bint wide

# Room for one step, in one block.
cdef struct Job:
    Tensor* tensors
    Counter* counters
    Span* spans
    size_t span_count


cdef inline void add_span(Job* job, Span span, bint written) noexcept:
    span.index = written
    job.spans[job.span_count] = span
    job.span_count += 1


cdef inline Span packed_span(const Exported* tensor, size_t size) noexcept:
    return Span(<size_t>tensor.data, <size_t>tensor.data + size * (tensor.bits // 8), 0, 0)


cdef size_t packed_size(const Exported* tensor) noexcept:
    """The number of values if, in some order of the axes, they are one run. Otherwise 0."""
    cdef int64_t size = 1, covered = 1
    cdef int axis
    for axis in range(tensor.ndim):
        size *= tensor.shape[axis]
    while covered < size:
        for axis in range(tensor.ndim):
            if tensor.shape[axis] > 1 and tensor.strides[axis] == covered:
                covered *= tensor.shape[axis]
                break
        else:
            return 0
    return size


cdef bint laid_out_alike(const Exported* a, const Exported* b) noexcept:
    cdef int axis
    if a.ndim != b.ndim or a.bits != b.bits:
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != b.shape[axis]:
            return False
        if a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]:
            return False
    return True


cdef bint describe_packed(Job* job, Exchange exchange, tuple operands, Py_ssize_t k) except -1:
    """The usual case, which needs no arrays: all of a parameter's tensors are one run, alike."""
    cdef Tensor* tensor = &job.tensors[k]
    cdef Exported param, other
    cdef int operand
    exchange.read((<list>operands[FDL_PARAM])[k], &param)
    tensor.size, other = packed_size(&param), param
    tensor.precision = tensor.grad_precision = FDL_FLOAT32 if param.bits == 32 else FDL_FLOAT64
    for operand in range(FDL_OPERANDS):
        if operands[operand] is None:
            continue
        if operand != FDL_PARAM:
            exchange.read((<list>operands[operand])[k], &other)
        if not tensor.size or not laid_out_alike(&param, &other):
            return False
        tensor.data[operand] = other.data
        add_span(job, packed_span(&other, tensor.size), operand != FDL_GRAD)
    return True


cdef int describe_strided(Job* job, Exchange exchange, tuple operands, Py_ssize_t k) except -1:
    cdef PyObject* arrays[<int>FDL_OPERANDS]
    cdef list views = [None if each is None else exchange.view(each[k]) for each in operands]
    cdef ndarray param = writable_floats(views[FDL_PARAM], "param")
    cdef int operand
    check_shape(views[FDL_GRAD], "grad", param, "param")
    for operand in range(FDL_OPERANDS):
        arrays[operand] = NULL
        if views[operand] is not None:
            if operand >= FDL_STATE:
                checked_state(views[operand], "state", param)
            arrays[operand] = <PyObject*>views[operand]
            add_span(job, span_of(views[operand]), operand != FDL_GRAD)
    return describe(&job.tensors[k], arrays)


cdef int find_counter(Job* job, Exchange exchange, object tensor, Py_ssize_t k) except -1:
    cdef Exported found
    exchange.read(tensor, &found)
    if packed_size(&found) != 1:
        raise ValueError("step must be one number")
    job.counters[k] = Counter(found.data, found.bits == 64)
    add_span(job, packed_span(&found, 1), True)
    return 0


cdef inline double count_of(Counter counter) noexcept:
    return (<double*>counter.data)[0] if counter.wide else (<float*>counter.data)[0]


cdef int run(
    Job* job, Rule rule, Exchange exchange, tuple operands, list steps, bint counted,
    double lr, double weight_decay,
) except -1:
    cdef Py_ssize_t count = len(steps), k, step, last_step = 0
    cdef size_t spans_before
    for k in range(count):
        spans_before = job.span_count
        if not describe_packed(job, exchange, operands, k):
            job.span_count = spans_before
            describe_strided(job, exchange, operands, k)
        rule.check_eps(job.tensors[k].precision, "param")
        if counted:
            find_counter(job, exchange, steps[k], k)
    for k in range(count):
        if counted and not 0 <= count_of(job.counters[k]) < 2.0**62:
            raise ValueError("step must be a count from 0")
        step = <Py_ssize_t>count_of(job.counters[k]) + 1 if counted else steps[k]
        if k and step == last_step:
            job.tensors[k].scalars = job.tensors[k - 1].scalars
        else:
            job.tensors[k].scalars, last_step = rule.scalars(lr, weight_decay, step), step
    if any_overlap(job.spans, job.span_count):
        raise ValueError("a parameter or its state may share memory with another tensor")
    for k in range(count if counted else 0):  # First, while they are still in cache.
        if job.counters[k].wide:
            (<double*>job.counters[k].data)[0] += 1
        else:
            (<float*>job.counters[k].data)[0] += 1
    update(job.tensors, count, rule.formula)
    return 0


def step_all(
    Rule rule not None, Exchange exchange not None, tuple operands not None, list steps not None,
    bint counted, lr, weight_decay,
):
    """Updates many tensors as one job, or raises with nothing written.

    `operands` has a list of parameters, one of gradients, and for each of the rule's three states
    a list or None. `steps` has each parameter's step from 1 or, if `counted`, a tensor that counts
    its steps so far, which is advanced.
    """
    cdef Py_ssize_t count = len(steps)
    cdef Job job
    cdef int operand
    for operand in range(FDL_OPERANDS):
        needed = operand < FDL_STATE or rule.state_names[operand - FDL_STATE] is not None
        if len(<list?>operands[operand]) != count if needed else operands[operand] is not None:
            raise ValueError("the tensors are not those that the rule needs")
    job.tensors = <Tensor*>PyMem_Calloc(
        count, sizeof(Tensor) + sizeof(Counter) + (<int>FDL_OPERANDS + 1) * sizeof(Span)
    )
    if not job.tensors:
        raise MemoryError
    job.counters = <Counter*>(job.tensors + count)
    job.spans, job.span_count = <Span*>(job.counters + count), 0
    try:
        run(
            &job, rule, exchange, operands, steps, counted,
            check_non_negative(lr, "lr"), check_non_negative(weight_decay, "weight_decay"),
        )
    finally:
        forget(job.tensors, count)
        PyMem_Free(job.tensors)
