"""Describes a `Network` and a data set to the compiled chain, which reads them where they lie."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from fastdl._core.arrays cimport is_native_float, real_array
from fastdl._core.loops cimport FDL_FLOAT32, FDL_FLOAT64
from fastdl._core.runtime cimport isa, parallel, threads
from fastdl.dense cimport _loops as loops
from fastdl.dense._product cimport operand_format

import numpy as np

from fastdl.dense.network import BATCHNORM_EPS

cnp.import_array()

cdef dict ACTIVATIONS = {
    "identity": loops.FDL_IDENTITY,
    "relu": loops.FDL_RELU,
    "tanh": loops.FDL_TANH,
    "sigmoid": loops.FDL_SIGMOID,
}
cdef dict PLACEMENTS = {
    None: loops.FDL_NO_BATCHNORM,
    "before": loops.FDL_BATCHNORM_BEFORE,
    "after": loops.FDL_BATCHNORM_AFTER,
}
cdef dict LOSSES = {
    "cross_entropy": loops.FDL_SOFTMAX,
    "binary_cross_entropy": loops.FDL_BINARY,
    "squared_error": loops.FDL_SQUARED,
    "poisson": loops.FDL_POISSON,
}
# By NumPy's number for the type, which is the same in either byte order.
cdef dict NUMBER_TYPES = {
    np.dtype(code).num: number_type
    for name, number_type in {
        "bool": loops.FDL_UINT8,
        "uint8": loops.FDL_UINT8,
        "uint16": loops.FDL_UINT16,
        "uint32": loops.FDL_UINT32,
        "uint64": loops.FDL_UINT64,
        "int8": loops.FDL_INT8,
        "int16": loops.FDL_INT16,
        "int32": loops.FDL_INT32,
        "int64": loops.FDL_INT64,
        "float16": loops.FDL_HALF,
        "float32": loops.FDL_SINGLE,
        "longdouble": loops.FDL_LONG_DOUBLE,
        "float64": loops.FDL_DOUBLE,
    }.items()
    for code in np.typecodes["All"]
    if np.dtype(code) == name
}


cdef class Binding:
    """The data is bound once. The network is bound for each call, since users can replace arrays.

    The data must have come through `read_matrix` and have the form of `Examples`.
    """

    def __init__(self, network, X, targets=None, sample_weight=None):
        self.network, self.dtype = network, network.dtype
        self.data_arrays = []
        self.chain.depth = len(network.widths) - 1
        self.chain.layers = <fdl_layer*>PyMem_Calloc(self.chain.depth, sizeof(fdl_layer))
        if not self.chain.layers:
            raise MemoryError
        self.chain.precision = FDL_FLOAT32 if self.dtype.itemsize == 4 else FDL_FLOAT64
        self.chain.parallel = parallel
        self.chain.loss.kind = LOSSES[network.loss.kind]
        if isinstance(X, ndarray):
            self.bind_inputs(X)
        else:
            self.bind_sparse_inputs(X)
        widths = network.widths
        self.rows, columns = X.shape
        if columns != widths[0]:
            raise ValueError(f"X has {columns} columns, but the network takes {widths[0]}")
        if 0 in widths:
            raise ValueError(f"every layer needs at least one unit, but the widths are {widths}")
        for k in range(self.chain.depth):
            self.chain.layers[k].inputs, self.chain.layers[k].units = widths[k], widths[k + 1]
        if targets is not None:
            self.bind_targets(targets, sample_weight)

    def __dealloc__(self):
        PyMem_Free(self.chain.layers)

    cdef char* hold(self, object array) except? NULL:
        """Keeps an array of the data alive, and returns its address. None gives NULL."""
        if array is None:
            return NULL
        self.data_arrays.append(array)
        return (<ndarray?>array).data

    cdef int bind_inputs(self, object X) except -1:
        cdef ndarray array = X
        self.chain.dense = loops.fdl_dense_rows(
            data=self.hold(array),
            row_stride=array.strides[0],
            column_stride=array.strides[1],
            columns=array.shape[1],
            type=NUMBER_TYPES[cnp.PyArray_TYPE(array)],
            byte_swapped=not cnp.PyArray_ISNOTSWAPPED(array),
            mean=NULL,
            scale=NULL,
        )
        moments = self.network.input_moments
        if moments is not None:
            self.chain.dense.mean = <double*>self.hold(moments.mean)
            self.chain.dense.scale = <double*>self.hold(moments.inverse_deviation)
        return 0

    cdef int bind_sparse_inputs(self, object X) except -1:
        cdef ndarray values = X.data
        index_type = np.promote_types(np.promote_types(X.indices.dtype, X.indptr.dtype), np.int32)
        self.chain.sparse = loops.fdl_sparse_rows(
            values=self.hold(values),
            value_stride=values.strides[0],
            type=NUMBER_TYPES[cnp.PyArray_TYPE(values)],
            byte_swapped=not cnp.PyArray_ISNOTSWAPPED(values),
            columns=self.hold(np.require(X.indices, index_type, "CA")),
            row_starts=self.hold(np.require(X.indptr, index_type, "CA")),
            wide_indices=index_type.itemsize == 8,
        )
        return 0

    cdef int bind_targets(self, object targets, object sample_weight) except -1:
        loss = self.network.loss
        outputs = self.chain.layers[self.chain.depth - 1].units
        if self.chain.loss.kind == loops.FDL_SOFTMAX:
            targets = np.ascontiguousarray(targets, np.int64)
            fits = targets.max() < outputs
        else:
            targets = np.ascontiguousarray(targets, self.dtype)
            fits = targets.shape[1] == outputs
        if not fits:
            raise ValueError(f"y does not fit a last layer of {outputs} units")
        self.chain.loss.targets = self.hold(targets)
        if sample_weight is not None:
            self.chain.loss.weights = self.hold(np.ascontiguousarray(sample_weight, self.dtype))
        if loss.gains is not None:
            self.chain.loss.gains = self.hold(np.ascontiguousarray(loss.gains, self.dtype))
        self.chain.loss.units = <double*>self.hold(loss.units)
        return 0

    cdef int bind_network(self, dict grads) except -1:
        """`grads` nests like the parameters. It is None for prediction."""
        network = self.network
        cdef dict params = network.params, statistics = network.statistics
        cdef loops.fdl_activation activation = ACTIVATIONS[network.activation]
        cdef loops.fdl_batchnorm_place batchnorm = PLACEMENTS[network.batchnorm]
        cdef size_t k, last = self.chain.depth - 1
        self.network_arrays = []
        self.chain.isa = isa()
        self.chain.threads = threads()
        self.chain.training = grads is not None
        can_round = self.chain.training and self.chain.precision == FDL_FLOAT32
        self.chain.format = operand_format(network.precision if can_round else None)
        for k in range(self.chain.depth):
            self.chain.layers[k].activation = activation if k < last else loops.FDL_IDENTITY
            self.chain.layers[k].batchnorm = batchnorm if k < last else loops.FDL_NO_BATCHNORM
            self.bind_layer(k, params, statistics, grads)
        return 0

    cdef int bind_layer(self, size_t k, dict params, dict statistics, dict grads) except -1:
        cdef fdl_layer* layer = &self.chain.layers[k]
        cdef ndarray W = self.packed(params["weights"][k], "weights", k), dW
        if W.ndim != 2 or <size_t>W.shape[0] != layer.inputs or <size_t>W.shape[1] != layer.units:
            raise wrong_shape("weights", k, W, (layer.inputs, layer.units))
        layer.weights_by_unit = cnp.PyArray_IS_F_CONTIGUOUS(W)
        layer.params[<int>loops.FDL_WEIGHTS] = W.data
        if grads is not None:
            dW = grads["weights"][k]
            if cnp.PyArray_IS_F_CONTIGUOUS(dW) != cnp.PyArray_IS_F_CONTIGUOUS(W):
                dW = grads["weights"][k] = np.zeros_like(W)
            self.network_arrays.append(dW)
            layer.grads[<int>loops.FDL_WEIGHTS] = dW.data

        if layer.batchnorm == loops.FDL_BATCHNORM_BEFORE:
            self.bind_vector(k, loops.FDL_BETA, params, "biases", grads)
        else:
            self.bind_vector(k, loops.FDL_BIAS, params, "biases", grads)
        if layer.batchnorm == loops.FDL_BATCHNORM_AFTER:
            self.bind_vector(k, loops.FDL_BETA, params, "betas", grads)
        if layer.batchnorm != loops.FDL_NO_BATCHNORM:
            self.bind_vector(k, loops.FDL_GAMMA, params, "gammas", grads)
            layer.running_mean = self.vector(statistics, "means", k)
            layer.running_var = self.vector(statistics, "variances", k)
            layer.eps = BATCHNORM_EPS
        return 0

    cdef int bind_vector(self, size_t k, int param, dict params, str name, dict grads) except -1:
        self.chain.layers[k].params[param] = self.vector(params, name, k)
        if grads is not None:
            self.chain.layers[k].grads[param] = self.vector(grads, name, k)
        return 0

    cdef char* vector(self, dict lists, str name, size_t k) except NULL:
        cdef ndarray array = self.packed(lists[name][k], name, k)
        cdef size_t units = self.chain.layers[k].units
        if array.ndim != 1 or <size_t>array.shape[0] != units:
            raise wrong_shape(name, k, array, (units,))
        return array.data

    cdef ndarray packed(self, object value, str name, size_t k):
        """The array itself if the chain can read it, in C or Fortran order, or else a copy."""
        cdef ndarray array
        if is_packed(value, self.dtype):
            array = <ndarray>value
        else:
            array = np.array(real_array(value, f"the {name} of layer {k}"), self.dtype)
        self.network_arrays.append(array)
        return array


cdef object wrong_shape(str name, size_t k, object array, tuple expected):
    return ValueError(f"the {name} of layer {k} must have shape {expected}, not {array.shape}")


cdef inline bint is_packed(object value, cnp.dtype dtype) noexcept:
    return (
        isinstance(value, ndarray)
        and is_native_float(<ndarray>value)
        and cnp.PyArray_TYPE(<ndarray>value) == dtype.type_num
        and cnp.PyArray_ISONESEGMENT(<ndarray>value)
    )
