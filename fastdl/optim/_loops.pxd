# The declarations of src_c/optim/, whose headers document them.
from fastdl._core.loops cimport fdl_isa


cdef extern from "core/loops.h" nogil:
    enum:
        FDL_SGD, FDL_RMSPROP, FDL_ADAM, FDL_AVERAGE

    enum:
        FDL_PARAM, FDL_GRAD, FDL_STATE, FDL_STATE_SLOTS, FDL_OPERANDS

    ctypedef struct fdl_scalars:
        double grad_scale, weight_decay, shrink, decay1, weight1, decay2, weight2
        double nesterov_velocity, nesterov_grad, eps_inside, root_scale, eps, rate

    ctypedef struct fdl_norm:
        double peak, squares

    ctypedef void (*fdl_update_loop)(const fdl_scalars*, char**, size_t) noexcept nogil

    ctypedef struct fdl_optim_loops:
        fdl_update_loop* update
        fdl_norm (*norm)(const char*, size_t) noexcept nogil
        int vector_bytes

    const fdl_optim_loops* fdl_optim_loops_of(const fdl_isa* isa, int precision)
