"""BatchNorm's arguments: checks them, and brings any layout and dtype to `normalize`."""

cimport numpy as cnp
from libc.string cimport memset
from numpy cimport ndarray

from fastdl._core.arrays cimport (
    MAX_DIMS,
    as_floats,
    axis_of,
    check_packed,
    check_shape,
    float_type,
    is_dense,
    is_native_float,
    memory_order,
    precision_of,
    real_array,
    view_of,
    writable_floats,
)
from fastdl._core.loops cimport FDL_FLOAT32, FDL_FLOAT64
from fastdl._core.outputs cimport new_output
from fastdl._core.overlap cimport check_apart, same_view
from fastdl._core.scalars cimport check_flag, check_non_negative
from fastdl.norm._normalize cimport (
    BACKWARD,
    BACKWARD_FROZEN,
    BETA,
    FORWARD,
    FORWARD_FROZEN,
    GAMMA,
    MEAN,
    TABLE_ROWS,
    VAR,
    Job,
    Vector,
    normalize,
    value_at,
)

import numpy as np

cnp.import_array()

cdef int[MAX_DIMS] C_ORDER = list(range(MAX_DIMS))


cdef class Call:
    """The arguments that all passes share, and the layout that they run in: x's memory order."""

    cdef ndarray x
    cdef int axis, typenum
    cdef int axes[MAX_DIMS]
    cdef Job job
    cdef ndarray out
    cdef list vectors  # Keeps alive what the job points at.

    cdef ndarray read_vector(self, object value, str name, int row):
        cdef ndarray array = real_array(value, name)
        cdef int axis = 0 if array.ndim == 1 else self.axis
        if not (
            array.ndim in (1, self.x.ndim)
            and array.shape[axis] == cnp.PyArray_SIZE(array) == <Py_ssize_t>self.job.features
        ):
            raise ValueError(
                f"{name} has shape {(<object>array).shape}, but x, of shape "
                f"{(<object>self.x).shape}, has {self.job.features} features along axis {self.axis}"
            )
        if self.out is not None:
            check_apart(self.out, "out", array, name)
        array = as_floats(array, name)
        self.vectors.append(array)
        self.job.given[row] = Vector(array.data, array.strides[axis], precision_of(array))
        return array

    cdef int read_statistics(self, object mean, object var) except -1:
        if mean is None or var is None:
            raise ValueError("frozen statistics need both mean and var")
        self.read_vector(mean, "mean", MEAN)
        self.read_vector(var, "var", VAR)
        cdef Vector given = self.job.given[<int>VAR]
        cdef Py_ssize_t k
        for k in range(<Py_ssize_t>self.job.features):
            if value_at(given, k) < 0:
                raise ValueError(f"var must be at least 0, but var[{k}] is {value_at(given, k)}")
        self.job.direction = FORWARD_FROZEN
        return 0

    cdef int read_out(self, object out) except -1:
        if out is not None:
            self.out = writable_floats(out, "out")
            check_shape(self.out, "out", self.x, "x")
            if cnp.PyArray_TYPE(self.out) != self.typenum:
                raise TypeError(
                    f"out must be {cnp.PyArray_DescrFromType(self.typenum)} for x of "
                    f"{self.x.dtype}, not {self.out.dtype}"
                )
        return 0

    cdef bint is_packed(self, ndarray array) noexcept:
        return (
            cnp.PyArray_TYPE(array) == self.typenum
            and is_native_float(array)
            and is_dense(array, self.axes)
        )

    cdef ndarray new_packed(self):
        return new_output(
            self.x.ndim, self.x.shape, self.axes, cnp.PyArray_DescrFromType(self.typenum)
        )

    cdef ndarray packed(self, ndarray array, ndarray room):
        """The array itself, or a packed copy in `room`, or in new memory if that is None."""
        if self.is_packed(array):
            return array
        if room is None:
            room = self.new_packed()
        cnp.PyArray_CopyInto(room, array)
        return room

    cdef ndarray run(self, ndarray dy):
        """The loops can work in place, so an input that needs packing borrows the result."""
        cdef bint direct = self.out is not None and self.is_packed(self.out)
        cdef ndarray result = self.out if direct else self.new_packed(), x
        if not cnp.PyArray_SIZE(result):
            return result if self.out is None else self.out
        if dy is not None:
            dy = self.packed(dy, result)
            self.job.dy = dy.data
        x = self.packed(self.x, None if self.job.dy == result.data else result)
        self.job.x, self.job.out = x.data, result.data
        normalize(&self.job)
        if self.out is None or direct:
            return result
        cnp.PyArray_CopyInto(self.out, result)
        return self.out


cdef Call begin(ndarray x, object axis, double eps, bint relu):
    if x.ndim < 2:
        raise ValueError(
            f"x must have 2 or more dimensions, not shape {(<object>x).shape}; "
            "use x[:, None] for one feature, or x[None] for one example"
        )
    cdef Call call = Call.__new__(Call)
    cdef Job* job = &call.job
    cdef size_t* extent = &job.rows
    cdef int k
    call.x, call.typenum, call.vectors = x, float_type(x), []
    call.axis = axis_of(x, x.ndim, axis, "x")
    memory_order(x, call.axes)
    job.rows, job.features, job.run = 1, x.shape[call.axis], 1
    for k in range(x.ndim):
        if call.axes[k] == call.axis:
            extent = &job.run
        else:
            extent[0] *= x.shape[call.axes[k]]
    job.precision = FDL_FLOAT32 if call.typenum == cnp.NPY_FLOAT32 else FDL_FLOAT64
    job.direction, job.eps, job.relu = FORWARD, eps, relu
    return call


cdef class Saved:
    """What `batchnorm_forward` leaves for `batchnorm_backward`.

    It holds copies of gamma and beta, and refers to x, which must stay unchanged until then.
    `count` is how many values each feature had.
    """

    def __init__(self):
        raise TypeError("only batchnorm_forward makes these")

    @property
    def mean(self):
        """The mean that was used, per feature, in float64."""
        return self.row(MEAN)

    @property
    def var(self):
        """The biased variance that was used, per feature, in float64."""
        return self.row(VAR)

    def _with_x(self, x):
        """A copy that refers to an equal x, or to None so as not to keep it alive meanwhile."""
        cdef Saved other = Saved.__new__(Saved)
        other.table, other.axis, other.count = self.table, self.axis, self.count
        other.eps, other.relu, other.frozen = self.eps, self.relu, self.frozen
        other.gamma_form, other.beta_form = self.gamma_form, self.beta_form
        if x is not None:
            other.x = view_of(real_array(x, "x"))
        return other

    cdef ndarray row(self, int index):
        cdef ndarray values = self.table[index]
        cnp.PyArray_CLEARFLAGS(values, cnp.NPY_ARRAY_WRITEABLE)  # Backward reads them.
        return values

    cdef ndarray room_for_gradient(self, ndarray array, Form form, Vector* vector):
        cdef cnp.npy_intp shape[MAX_DIMS]
        cdef int k
        for k in range(form.ndim):
            shape[k] = self.table.shape[1] if form.ndim == 1 or k == self.axis else 1
        if array is None:
            array = cnp.PyArray_EMPTY(form.ndim, shape, form.typenum, False)
        else:
            check_packed(array, "a gradient", form.typenum, -1, self.table.shape[1], True)
        if not self.count:
            memset(array.data, 0, cnp.PyArray_NBYTES(array))
        vector[0] = Vector(array.data, cnp.PyArray_ITEMSIZE(array), precision_of(array))
        return array


cdef Form read_affine(Call call, object value, str name, int row, Form default) except *:
    if value is None:
        return default
    cdef ndarray array = call.read_vector(value, name, row)
    return Form(array.ndim, cnp.PyArray_TYPE(array))


cdef Saved new_saved(Call call, ndarray table):
    cdef Saved saved = Saved.__new__(Saved)
    cdef cnp.npy_intp[2] shape = [<int>TABLE_ROWS, call.job.features]
    saved.x, saved.axis = view_of(call.x), call.axis
    saved.eps, saved.relu = call.job.eps, call.job.relu
    saved.frozen, saved.count = call.job.direction == FORWARD_FROZEN, call.job.rows * call.job.run
    if table is None:
        table = new_output(2, shape, C_ORDER, cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64))
    saved.table = check_packed(table, "table", cnp.NPY_FLOAT64, shape[0], shape[1], True)
    if not saved.count:
        saved.table.fill(np.nan)
    call.job.table = <double*>saved.table.data
    return saved


def new_table(features):
    """Room for what forward saves, for a caller that would not have each call allocate it."""
    return np.empty((TABLE_ROWS, features))


def forward(
    x,
    gamma=None,
    beta=None,
    axis=1,
    eps=1e-5,
    relu=False,
    mean=None,
    var=None,
    out=None,
    bint allow_single_value=False,
    table=None,
    bint detect_changes=True,
):
    cdef Call call = begin(real_array(x, "x"), axis, check_non_negative(eps, "eps"), check_flag(relu, "relu"))
    call.read_out(out)
    cdef Form gamma_form = read_affine(call, gamma, "gamma", GAMMA, Form(1, call.typenum))
    cdef Form beta_form = read_affine(call, beta, "beta", BETA, gamma_form)
    if mean is not None or var is not None:
        call.read_statistics(mean, var)
    elif call.job.rows * call.job.run == 1 and not allow_single_value:
        raise ValueError(
            f"x, of shape {(<object>call.x).shape}, has one value per feature, which leaves no "
            "variance to train on; Batches(..., merge_last=True) avoids a last batch of one"
        )
    if out is not None:
        check_apart(call.out, "out", call.x, "x, which backward needs unchanged")
    cdef Saved saved = new_saved(call, table)
    saved.gamma_form, saved.beta_form = gamma_form, beta_form
    return call.run(None), saved


def backward(dy, saved, out=None, dgamma=None, dbeta=None):
    if not isinstance(saved, Saved) or (<Saved>saved).x is None:
        raise TypeError(
            f"saved must be the second result of batchnorm_forward, not {type(saved).__name__}"
        )
    cdef Saved kept = saved
    cdef ndarray upstream = real_array(dy, "dy")
    check_shape(upstream, "dy", kept.x, "x")
    cdef Call call = begin(kept.x, kept.axis, kept.eps, kept.relu)
    check_packed(kept.table, "saved", cnp.NPY_FLOAT64, TABLE_ROWS, call.job.features, False)
    call.read_out(out)
    if out is not None:
        check_apart(call.out, "out", kept.x, "x")
        if not same_view(call.out, upstream):
            check_apart(call.out, "out", upstream, "dy")
    call.job.direction = BACKWARD_FROZEN if kept.frozen else BACKWARD
    call.job.table = <double*>kept.table.data
    dgamma = kept.room_for_gradient(dgamma, kept.gamma_form, &call.job.dgamma)
    dbeta = kept.room_for_gradient(dbeta, kept.beta_form, &call.job.dbeta)
    return call.run(upstream), dgamma, dbeta


def inference(x, gamma, beta, mean, var, axis=1, eps=1e-5, relu=False, out=None):
    cdef Call call = begin(real_array(x, "x"), axis, check_non_negative(eps, "eps"), check_flag(relu, "relu"))
    call.read_out(out)
    if gamma is not None:
        call.read_vector(gamma, "gamma", GAMMA)
    if beta is not None:
        call.read_vector(beta, "beta", BETA)
    call.read_statistics(mean, var)
    if out is not None and not same_view(call.out, call.x):
        check_apart(call.out, "out", call.x, "x")
    return call.run(None)


def moments(x, axis):
    """The rows mean, variance and the mean's rounding error; and the values per feature."""
    cdef Call call = begin(real_array(x, "x"), axis, 0, False)
    cdef Saved saved = new_saved(call, None)
    cdef ndarray packed = call.packed(call.x, None)
    if cnp.PyArray_SIZE(packed):
        call.job.x = packed.data
        normalize(&call.job)
    return saved.table[:GAMMA].copy(), saved.count
