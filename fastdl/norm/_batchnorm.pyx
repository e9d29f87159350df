"""BatchNorm's entry points. They check the arguments, and pack any layout and dtype for the loops.

x has C features along `axis`, and n values of each.

              forward                             backward
    reads     x; gamma and beta of shape (C,)     dy, shaped like x; `Saved`
    returns   y, shaped like x; `Saved`           dx, shaped like x; dgamma and dbeta of shape (C,)

`Saved` holds a reference to x, a fingerprint of x, and a (5, C) table of the statistics, gamma and
beta. It holds neither y nor the ReLU's mask, which backward computes again.
"""

cimport cython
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
from fastdl.norm._fingerprint cimport check_samples, take_samples
from fastdl.norm._normalize cimport BETA, GAMMA, MEAN, TABLE_ROWS, VAR, BatchNormJob, normalize
from fastdl.norm._vector cimport Vector, value_at

import numpy as np

cnp.import_array()

cdef int[MAX_DIMS] C_ORDER = list(range(MAX_DIMS))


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
    bint detect_changes=True,
):
    """`fastdl.batchnorm_forward`, with two more arguments.

    Args:
        allow_single_value: Whether a batch may have just one value per feature.
        detect_changes: Whether backward refuses an x that has changed. A caller that owns or
            guards x can turn this off.
    """
    cdef Operands operands = read_operands(x, axis, eps, relu, out)
    cdef GradientType like_x = GradientType(ndim=1, typenum=operands.typenum)
    cdef GradientType dgamma_type = operands.read_parameter(gamma, "gamma", GAMMA, like_x)
    cdef GradientType dbeta_type = operands.read_parameter(beta, "beta", BETA, dgamma_type)
    if mean is not None or var is not None:
        operands.read_statistics(mean, var)
    elif operands.job.rows * operands.job.run == 1 and not allow_single_value:
        raise ValueError(
            f"x, of shape {(<object>operands.x).shape}, has one value per feature, which leaves no "
            "variance to train on; Batches(..., merge_last=True) avoids a last batch of one"
        )
    if out is not None:
        check_apart(operands.out, "out", operands.x, "x, which backward needs unchanged")
    cdef Saved saved = new_saved(operands)
    saved.dgamma_type = dgamma_type
    saved.dbeta_type = dbeta_type
    saved.has_fingerprint = detect_changes
    return operands.run_forward(&saved.fingerprint if detect_changes else NULL), saved


def backward(dy, saved, out=None, dgamma=None, dbeta=None):
    """`fastdl.batchnorm_backward`, which can also write into given vectors `dgamma` and `dbeta`."""
    if not isinstance(saved, Saved) or (<Saved>saved).x is None:
        raise TypeError(
            f"saved must be the second result of batchnorm_forward, not {type(saved).__name__}"
        )
    cdef Saved kept = saved
    cdef ndarray dy_array = real_array(dy, "dy")
    check_shape(dy_array, "dy", kept.x, "x")
    cdef Operands operands = new_operands(kept.x, kept.axis)
    cdef BatchNormJob* job = &operands.job
    check_packed(kept.table, "saved", cnp.NPY_FLOAT64, TABLE_ROWS, job.features, False)
    if out is not None:
        operands.read_out(out)
        check_apart(operands.out, "out", kept.x, "x")
        if not same_view(operands.out, dy_array):
            check_apart(operands.out, "out", dy_array, "dy")
    job.eps = kept.eps
    job.relu = kept.relu
    job.frozen = kept.frozen
    job.table = <double*>kept.table.data
    job.overwrites_gradients = dgamma is not None or dbeta is not None
    dgamma = gradient_array(kept, dgamma, "the gradient dgamma", kept.dgamma_type, &job.dgamma)
    dbeta = gradient_array(kept, dbeta, "the gradient dbeta", kept.dbeta_type, &job.dbeta)
    dx = operands.run_backward(dy_array, &kept.fingerprint if kept.has_fingerprint else NULL)
    return dx, dgamma, dbeta


def inference(x, gamma, beta, mean, var, axis=1, eps=1e-5, relu=False, out=None):
    """`fastdl.batchnorm_inference`."""
    cdef Operands operands = read_operands(x, axis, eps, relu, out)
    if gamma is not None:
        operands.read_vector(gamma, "gamma", GAMMA)
    if beta is not None:
        operands.read_vector(beta, "beta", BETA)
    operands.read_statistics(mean, var)
    if out is not None and not same_view(operands.out, operands.x):
        check_apart(operands.out, "out", operands.x, "x")
    return operands.run_forward(NULL)


def moments(x, axis):
    """Returns a (3, C) array of the mean, variance and mean's rounding error, and the count n."""
    cdef Operands operands = new_operands(real_array(x, "x"), axis)
    cdef Saved saved = new_saved(operands)
    cdef ndarray packed = operands.packed(operands.x, None)
    if operands.size:
        operands.job.x = packed.data
        normalize(&operands.job)
    return saved.table[:GAMMA].copy(), saved.count


cdef class Saved:
    """What `batchnorm_forward` leaves for `batchnorm_backward`.

    It holds the statistics and copies of gamma and beta. It refers to x without copying it, and
    backward raises an error if x has changed.

    Attributes:
        count: How many values each feature had.
    """

    def __init__(self):
        raise TypeError("only batchnorm_forward can make a Saved")

    @property
    def mean(self):
        """The mean that was used, per feature, in float64."""
        return read_only_row(self.table, MEAN)

    @property
    def var(self):
        """The biased variance that was used, per feature, in float64."""
        return read_only_row(self.table, VAR)

    def _with_x(self, x):
        """A copy that refers to another array of x's values, or to None so that x can be freed.

        The caller answers for those values: backward does not check them.
        """
        cdef Saved other = Saved.__new__(Saved)
        other.table = self.table
        other.axis = self.axis
        other.count = self.count
        other.eps = self.eps
        other.relu = self.relu
        other.frozen = self.frozen
        other.dgamma_type = self.dgamma_type
        other.dbeta_type = self.dbeta_type
        if x is not None:
            other.x = view_of(real_array(x, "x"))
        return other


cdef Saved new_saved(Operands operands):
    cdef BatchNormJob* job = &operands.job
    cdef Saved saved = Saved.__new__(Saved)
    cdef cnp.npy_intp[2] shape = [<int>TABLE_ROWS, job.features]
    saved.x = view_of(operands.x)
    saved.axis = operands.axis
    saved.eps = job.eps
    saved.relu = job.relu
    saved.frozen = job.frozen
    saved.count = job.rows * job.run
    saved.table = new_output(2, shape, C_ORDER, cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64))
    if not saved.count:
        saved.table.fill(np.nan)
    job.table = <double*>saved.table.data
    return saved


cdef ndarray read_only_row(ndarray table, int index):
    cdef ndarray values = table[index]
    cnp.PyArray_CLEARFLAGS(values, cnp.NPY_ARRAY_WRITEABLE)  # Backward still needs them.
    return values


cdef ndarray gradient_array(
    Saved saved, ndarray array, str name, GradientType wanted, Vector* vector
):
    """Checks the array that takes dgamma or dbeta, or makes one, and points `vector` at it."""
    cdef Py_ssize_t features = saved.table.shape[1]
    cdef cnp.npy_intp shape[MAX_DIMS]
    cdef int k
    if array is None:
        for k in range(wanted.ndim):
            shape[k] = features if wanted.ndim == 1 or k == saved.axis else 1
        array = cnp.PyArray_EMPTY(wanted.ndim, shape, wanted.typenum, False)
    else:
        check_packed(array, name, float_type(array), -1, features, True)
    if not saved.count:
        memset(array.data, 0, cnp.PyArray_NBYTES(array))
    vector[0] = Vector(array.data, cnp.PyArray_ITEMSIZE(array), precision_of(array))
    return array


@cython.final
@cython.no_gc
cdef class Operands:
    """The checked arrays of one call, and the job that points at them.

    An array is packed if it has the dtype that the pass computes in, and no gaps when its axes are
    taken in x's memory order. The loops take only packed arrays.
    """

    cdef ndarray x, out
    cdef size_t size
    cdef int axis, typenum
    cdef int memory_order[MAX_DIMS]
    cdef BatchNormJob job
    cdef list vectors  # Keeps alive the arrays that `job.given` points at.

    cdef ndarray read_vector(self, object value, str name, int row):
        """Checks an argument with one number per feature, and gives it to the job."""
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
        if not is_native_float(array):
            array = as_floats(array, name)
        if self.vectors is None:
            self.vectors = [None, None, None, None, None]
        self.vectors[row] = array
        self.job.given[row] = Vector(array.data, array.strides[axis], precision_of(array))
        return array

    cdef GradientType read_parameter(
        self, object value, str name, int row, GradientType default
    ) except *:
        """Reads gamma or beta, which may be None, and returns the type of its gradient."""
        if value is None:
            return default
        cdef ndarray array = self.read_vector(value, name, row)
        return GradientType(ndim=array.ndim, typenum=cnp.PyArray_TYPE(array))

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
        self.job.frozen = True
        return 0

    cdef int read_out(self, object out) except -1:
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
            and is_dense(array, self.memory_order)
        )

    cdef ndarray new_packed(self):
        return new_output(
            self.x.ndim, self.x.shape, self.memory_order, cnp.PyArray_DescrFromType(self.typenum)
        )

    cdef ndarray packed(self, ndarray array, ndarray spare):
        """The array itself, or a packed copy in `spare`, or in new memory if that is None."""
        if self.is_packed(array):
            return array
        if spare is None:
            spare = self.new_packed()
        cnp.PyArray_CopyInto(spare, array)
        return spare

    cdef ndarray result_array(self):
        """Where the loops write. They can work in place, so it can also hold a packed input."""
        if self.out is not None and self.is_packed(self.out):
            return self.out
        return self.new_packed()

    cdef ndarray run_forward(self, Fingerprint* fingerprint):
        """Returns y. It fills in the fingerprint, unless that is NULL."""
        cdef ndarray y = self.result_array()
        if not self.size:
            return self.deliver(y)
        cdef ndarray x = self.packed(self.x, y)
        if fingerprint:
            take_samples(fingerprint, x, self.size)
            self.job.takes_checksum = True
        self.job.x = x.data
        self.job.out = y.data
        normalize(&self.job)
        if fingerprint:
            fingerprint.checksum = self.job.checksum
        return self.deliver(y)

    cdef ndarray run_backward(self, ndarray dy, const Fingerprint* fingerprint):
        """Returns dx. It checks x against the fingerprint, unless that is NULL."""
        cdef ndarray dx = self.result_array()
        if not self.size:
            return self.deliver(dx)
        # x must not be packed into the caller's `out`, which may be dy, and which must stay
        # untouched if the samples show that x has changed.
        cdef ndarray x = self.packed(self.x, None if dx is self.out else dx)
        if fingerprint:
            check_samples(fingerprint, x)
            self.job.takes_checksum = True
            self.job.expected_checksum = fingerprint.checksum
        dy = self.packed(dy, None if x is dx else dx)
        self.job.x = x.data
        self.job.dy = dy.data
        self.job.out = dx.data
        normalize(&self.job)
        return self.deliver(dx)

    cdef ndarray deliver(self, ndarray result):
        if self.out is None or self.out is result:
            return result
        cnp.PyArray_CopyInto(self.out, result)
        return self.out


cdef Operands new_operands(ndarray x, object axis):
    """Sees x, in its memory order, as an array of shape (rows, features, run)."""
    if x.ndim < 2:
        raise ValueError(
            f"x must have 2 or more dimensions, not shape {(<object>x).shape}; "
            "use x[:, None] for one feature, or x[None] for one example"
        )
    cdef Operands operands = Operands.__new__(Operands)
    cdef BatchNormJob* job = &operands.job
    cdef bint past_features = False
    cdef int k
    operands.x = x
    operands.typenum = float_type(x)
    operands.axis = axis_of(x, x.ndim, axis, "x")
    memory_order(x, operands.memory_order)
    job.precision = FDL_FLOAT32 if operands.typenum == cnp.NPY_FLOAT32 else FDL_FLOAT64
    job.features = x.shape[operands.axis]
    job.rows = job.run = 1
    for k in operands.memory_order[:x.ndim]:
        if k == operands.axis:
            past_features = True
        elif past_features:
            job.run *= x.shape[k]
        else:
            job.rows *= x.shape[k]
    operands.size = job.rows * job.features * job.run
    return operands


cdef Operands read_operands(object x, object axis, object eps, object relu, object out):
    """Checks the arguments that forward and inference share."""
    cdef Operands operands = new_operands(real_array(x, "x"), axis)
    operands.job.eps = check_non_negative(eps, "eps")
    operands.job.relu = check_flag(relu, "relu")
    if out is not None:
        operands.read_out(out)
    return operands
