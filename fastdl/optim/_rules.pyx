"""Each optimizer's settings, checked, and turned into the scalars of one of the shared loops."""

from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport pow, sqrt

from fastdl._core.loops cimport FDL_FLOAT32
from fastdl._core.scalars cimport (
    check_below_one,
    check_flag,
    check_non_negative,
    check_positive,
    check_unit_interval,
)
from fastdl.optim._loops cimport FDL_ADAM, FDL_RMSPROP, FDL_SGD


cdef inline double smallest_normal(int precision) noexcept:
    return FLT_MIN if precision == FDL_FLOAT32 else DBL_MIN


cdef class Rule:
    """An update rule: which loop to run, with which state and which scalars.

    A subclass sets `formula` and `state_names`, and overrides `adjust`. `state_names` has
    a name for each of the loop's three state slots, or None where the settings need no state.
    """

    def __cinit__(self):
        self.eps = 1  # Rules without an eps pass the check on it.

    cdef int set_shared_options(
        self, object decoupled_decay, object maximize, object check_finite
    ) except -1:
        self.decoupled_decay = check_flag(decoupled_decay, "decoupled_decay")
        self.maximize = check_flag(maximize, "maximize")
        self.check_finite = check_flag(check_finite, "check_finite")
        return 0

    cdef bint eps_vanishes(self, int precision) noexcept:
        return self.eps < smallest_normal(precision)

    cdef int check_eps(self, int precision, str name) except -1:
        if self.eps_vanishes(precision):
            raise ValueError(
                f"eps={self.eps} vanishes in the dtype of {name}, so that a zero gradient would "
                f"give 0/0; use at least {smallest_normal(precision):.1e}"
            )
        return 0

    cdef fdl_scalars scalars(self, double lr, double weight_decay, Py_ssize_t step) noexcept nogil:
        cdef fdl_scalars scalars = fdl_scalars(
            grad_scale=-1 if self.maximize else 1,
            weight_decay=0 if self.decoupled_decay else weight_decay,
            shrink=1 - lr * weight_decay if self.decoupled_decay else 1,
            decay1=0,
            weight1=1,
            decay2=0,
            weight2=1,
            nesterov_velocity=0,
            nesterov_grad=0,
            eps_inside=0,
            root_scale=1,
            eps=self.eps,
            rate=lr,
        )
        self.adjust(&scalars, lr, step)
        return scalars

    cdef void adjust(self, fdl_scalars* scalars, double lr, Py_ssize_t step) noexcept nogil:
        """Changes the scalars of plain gradient descent into this rule's, for a step from 1."""


cdef class SgdRule(Rule):
    cdef double momentum, dampening
    cdef bint nesterov, lr_in_velocity

    def __init__(
        self, momentum, dampening, nesterov, lr_in_velocity, decoupled_decay, maximize, check_finite
    ):
        self.set_shared_options(decoupled_decay, maximize, check_finite)
        self.formula = FDL_SGD
        self.momentum = check_non_negative(momentum, "momentum")
        self.dampening = check_unit_interval(dampening, "dampening")
        self.nesterov = check_flag(nesterov, "nesterov")
        self.lr_in_velocity = check_flag(lr_in_velocity, "lr_in_velocity")
        self.state_names = ("velocity", None, None) if self.momentum else (None, None, None)

    cdef void adjust(self, fdl_scalars* scalars, double lr, Py_ssize_t step) noexcept nogil:
        cdef double grad_weight = 1
        if not self.momentum:
            return
        if self.lr_in_velocity:
            grad_weight = lr
            scalars.rate = 1
        scalars.weight1 = grad_weight
        if step > 1:  # The first velocity is the gradient itself, without dampening.
            scalars.decay1 = self.momentum
            scalars.weight1 *= 1 - self.dampening
        if self.nesterov:
            scalars.nesterov_velocity = self.momentum
            scalars.nesterov_grad = grad_weight


cdef class MomentumRule(Rule):
    cdef double beta

    def __init__(self, beta, decoupled_decay, maximize, check_finite):
        self.set_shared_options(decoupled_decay, maximize, check_finite)
        self.formula = FDL_SGD
        self.beta = check_below_one(beta, "beta")
        self.state_names = ("velocity", None, None)

    cdef void adjust(self, fdl_scalars* scalars, double lr, Py_ssize_t step) noexcept nogil:
        scalars.decay1 = self.beta
        scalars.weight1 = 1 - self.beta


cdef class RmspropRule(Rule):
    cdef double beta, momentum
    cdef bint eps_inside_root, lr_in_velocity

    def __init__(
        self, beta, eps, eps_inside_root, centered, momentum, lr_in_velocity,
        decoupled_decay, maximize, check_finite,
    ):
        self.set_shared_options(decoupled_decay, maximize, check_finite)
        self.formula = FDL_RMSPROP
        self.beta = check_below_one(beta, "beta")
        self.eps = check_positive(eps, "eps")
        self.eps_inside_root = check_flag(eps_inside_root, "eps_inside_root")
        self.momentum = check_non_negative(momentum, "momentum")
        self.lr_in_velocity = check_flag(lr_in_velocity, "lr_in_velocity")
        self.state_names = (
            "mean_square",
            "mean_grad" if check_flag(centered, "centered") else None,
            "velocity" if self.momentum else None,
        )

    cdef void adjust(self, fdl_scalars* scalars, double lr, Py_ssize_t step) noexcept nogil:
        scalars.decay1 = self.momentum
        scalars.decay2 = self.beta
        scalars.weight2 = 1 - self.beta
        if self.eps_inside_root:
            scalars.eps_inside = self.eps
            scalars.eps = 0
        if self.momentum and self.lr_in_velocity:
            scalars.weight1 = lr
            scalars.rate = 1


cdef class AdamRule(Rule):
    cdef double beta1, beta2
    cdef bint eps_before_correction

    def __init__(
        self, beta1, beta2, eps, amsgrad, eps_before_correction,
        decoupled_decay, maximize, check_finite,
    ):
        self.set_shared_options(decoupled_decay, maximize, check_finite)
        self.formula = FDL_ADAM
        self.beta1 = check_below_one(beta1, "beta1")
        self.beta2 = check_below_one(beta2, "beta2")
        self.eps = check_positive(eps, "eps")
        self.eps_before_correction = check_flag(eps_before_correction, "eps_before_correction")
        if check_flag(amsgrad, "amsgrad"):
            self.state_names = ("m", "v", "max_v")
        else:
            self.state_names = ("m", "v", None)

    cdef void adjust(self, fdl_scalars* scalars, double lr, Py_ssize_t step) noexcept nogil:
        cdef double root_correction = sqrt(1 - pow(self.beta2, step))
        scalars.decay1 = self.beta1
        scalars.weight1 = 1 - self.beta1
        scalars.decay2 = self.beta2
        scalars.weight2 = 1 - self.beta2
        scalars.rate = lr / (1 - pow(self.beta1, step))
        if self.eps_before_correction:
            scalars.rate *= root_correction
        else:
            scalars.root_scale = 1 / root_correction
