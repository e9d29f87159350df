# cython: boundscheck=False, wraparound=False
"""Decides which code updates each parameter of a group, before anything is written.

It runs for every parameter at every step, which is why it is compiled. It reaches PyTorch only
through Python attributes and DLPack.
"""

from cpython.dict cimport PyDict_Next
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject

from fastdl._core.dlpack cimport Exchange
from fastdl._core.views cimport OTHER_PRECISION
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM, FDL_STATE
from fastdl.optim._rules cimport Rule
from fastdl.optim._tensors cimport COUNTER, ROW_LENGTH, ROW_SUBJECTS, TensorStep

from functools import cache

import torch

cdef object Tensor = torch.Tensor
cdef object Parameter = torch.nn.Parameter
cdef object STRIDED = torch.strided
cdef object is_neg = torch.Tensor.is_neg
cdef object HALF_DTYPES = (torch.bfloat16, torch.float16)
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled


cdef enum Route:
    KERNELS
    FUSED  # PyTorch's fused kernel.
    FOREACH  # PyTorch's foreach code.
    DEFAULT  # Whatever PyTorch's own class would run. It may raise an error.


@cache
def dtype_reason(dtype):
    return f"its dtype is {str(dtype).removeprefix('torch.')}"


cdef inline bint is_plain_tensor(object value) noexcept:
    """The values of a subclass may not be what its memory holds."""
    return type(value) is Tensor or type(value) is Parameter


cdef inline bint is_inference(object tensor) except -1:
    """`Tensor.is_inference` releases the GIL, which makes it three times slower than this."""
    try:
        tensor._version
    except RuntimeError:  # Inference tensors have no version counter.
        return True
    return False


cdef class GroupPlan:
    """The routes of a group's parameters in one step. Parameters without a gradient have none.

    Args:
        optimizer: A `fastdl.torch` optimizer, which supplies the state and makes new state.
        group: The parameter group.
        exchange: The DLPack exchange for PyTorch's tensors.
        rule: The group's rule, or None if the kernels cannot take its settings.
        settings_reason: Why there is no rule.
    """

    cdef readonly list params
    cdef readonly list reasons  # For each parameter, why it falls back, or None.
    cdef readonly bint falls_back  # Whether any parameter does.

    cdef object optimizer, group
    cdef Rule rule
    cdef dict state_slots  # The state slot for each key of the state that the group needs.
    cdef Py_ssize_t state_cursor  # A position in the optimizer's state; see `state_of`.
    cdef bint counts_steps, in_inference_mode, has_overlaps
    cdef list rows  # For each parameter its tensors, laid out as `TensorStep` takes them.
    cdef dict new_states  # By index. The optimizer gets each one only when it is used.
    cdef Route* routes
    cdef TensorStep kernel_step

    def __cinit__(self, optimizer, group, Exchange exchange, Rule rule, str settings_reason):
        cdef Py_ssize_t k
        self.optimizer = optimizer
        self.group = group
        self.rule = rule
        self.state_slots = optimizer._state_slots(group)
        self.counts_steps = optimizer._counts_steps
        self.in_inference_mode = is_inference_mode_enabled()
        self.new_states = {}
        self.collect_gradients()
        self.reasons = [None] * len(self.params)
        self.kernel_step = TensorStep.__new__(TensorStep, exchange, len(self.params))
        self.routes = <Route*>PyMem_Calloc(len(self.params), sizeof(Route))
        if not self.routes:
            raise MemoryError

        states = optimizer.state
        for k in range(len(self.params)):
            problem = self.describe(k, states)
            if problem is not None:
                self.fall_back(k, DEFAULT, problem)
            elif self.kernel_step.precision(k) == OTHER_PRECISION:
                self.fall_back(k, FOREACH, dtype_reason(self.params[k].dtype))
            elif rule is None:
                self.fall_back(k, FOREACH, settings_reason)
            elif rule.eps_vanishes(self.kernel_step.precision(k)):
                self.fall_back(k, FOREACH, "eps is too small for its dtype")
        overlapping = self.kernel_step.find_overlapping()
        for k in overlapping:
            self.fall_back(k, FOREACH, "it shares memory with another tensor of the step")
        if self.falls_back:
            self.choose_fastest_routes(overlapping)

    def __dealloc__(self):
        PyMem_Free(self.routes)

    cdef int collect_gradients(self) except -1:
        cdef list row
        self.params = []
        self.rows = []
        for param in self.group["params"]:
            grad = param.grad
            if grad is not None:
                row = [None] * ROW_LENGTH
                row[FDL_PARAM] = param
                row[FDL_GRAD] = grad
                self.params.append(param)
                self.rows.append(row)
        return 0

    cdef str describe(self, Py_ssize_t k, object states):
        """Completes row k and describes it. Returns None, or why it needs the DEFAULT route."""
        cdef list row = <list>self.rows[k]
        cdef int entry
        param = row[FDL_PARAM]
        grad = row[FDL_GRAD]
        if not is_plain_tensor(param):
            return f"it is a {type(param).__name__}, a subclass of Tensor"
        if not is_plain_tensor(grad):
            return f"its gradient is a {type(grad).__name__}, a subclass of Tensor"
        if not param.is_cpu:
            return f"it is on the device {param.device.type}"
        if grad.layout is not STRIDED:
            return "its gradient is sparse" if "sparse" in str(grad.layout) else "it is not strided"
        if not self.in_inference_mode and is_inference(param):
            return "it was made in inference mode"
        if self.state_slots:
            problem = self.collect_state(k, self.state_of(param, states))
            if problem is not None:
                return problem
        for entry in range(COUNTER):
            if row[entry] is not None and is_neg(row[entry]):
                return f"{ROW_SUBJECTS[entry]} is a negated view"
        # Without a counter, as in SGD, the first step is the only one that differs from the rest.
        return self.kernel_step.describe(k, row, 1 if self.has_new_state(k) else 2)

    cdef object state_of(self, object param, object states):
        """A quicker `states.get(param)`, which avoids the Python code that hashes a tensor.

        The entries are usually in the order of the parameters, so it tries the next entry first.
        """
        cdef PyObject* key = NULL
        cdef PyObject* value = NULL
        if PyDict_Next(states, &self.state_cursor, &key, &value) and key == <PyObject*>param:
            return <object>value
        return states.get(param)

    cdef str collect_state(self, Py_ssize_t k, object state):
        cdef list row = <list>self.rows[k]
        cdef int slot
        if not state or not (self.counts_steps or state.get("momentum_buffer") is not None):
            state = self.optimizer._new_state(self.group, row[FDL_PARAM], self.state_slots)
            self.new_states[k] = state
        cdef dict tensors = state if type(state) is dict else dict(state)
        for key, slot in self.state_slots.items():
            row[FDL_STATE + slot] = tensor = tensors.get(key)
            if not is_plain_tensor(tensor):
                return f"its state has no plain tensor under {key!r}"
        if self.counts_steps:
            row[COUNTER] = tensors.get("step")
            if not is_plain_tensor(row[COUNTER]):
                return "its step count is not a plain tensor"
        # A parameter's state tensors are made together, so the first one stands for all.
        if not self.in_inference_mode and is_inference(row[FDL_STATE]):
            return "its state was made in inference mode"
        return None

    cdef inline bint has_new_state(self, Py_ssize_t k) except -1:
        return self.new_states and k in self.new_states

    cdef int fall_back(self, Py_ssize_t k, Route route, str reason) except -1:
        self.kernel_step.leave_out(k)
        self.routes[k] = route
        self.reasons[k] = reason
        self.falls_back = True
        return 0

    cdef int choose_fastest_routes(self, set overlapping) except -1:
        """Replaces each FOREACH route by the fastest one that gives PyTorch's result."""
        cdef Py_ssize_t k
        fused_dtypes = self.optimizer._fused_dtypes(self.group)
        cdef bint may_use_foreach = self.optimizer._may_use_foreach(self.group)
        for k in range(len(self.params)):
            if self.routes[k] == FOREACH:
                self.routes[k] = <Route>self.fastest_route(k, fused_dtypes, may_use_foreach)

        # The result for overlapping tensors depends on the order of operations. The default code
        # finishes one parameter before it starts the next. So does the fused kernel, but not
        # the foreach code, and not two routes together.
        self.has_overlaps = bool(overlapping)
        cdef bint fuse_overlapping = not self.group.get("fused")
        for k in overlapping:
            if self.routes[k] != FUSED or self.has_new_state(k):
                fuse_overlapping = False
            elif self.kernel_step.operands_overlap(k):
                fuse_overlapping = False
        if not fuse_overlapping:
            for k in overlapping:
                self.routes[k] = DEFAULT
        return 0

    cdef int fastest_route(self, Py_ssize_t k, object fused_dtypes, bint may_use_foreach) except -1:
        dtype = self.params[k].dtype
        if not self.has_one_dtype(k, dtype):
            return DEFAULT
        # A fused kernel pairs values by their order in memory, whatever the strides say.
        if dtype in fused_dtypes and self.kernel_step.is_contiguous_alike(k):
            # Fused SGD cannot mix a parameter's first step with the later steps of others.
            if self.counts_steps or not self.has_new_state(k):
                return FUSED
        # On the CPU, the foreach code rounds a state's decay rate, such as 0.99, to its dtype.
        if self.state_slots and dtype in HALF_DTYPES:
            return DEFAULT
        return FOREACH if may_use_foreach else DEFAULT

    cdef bint has_one_dtype(self, Py_ssize_t k, object dtype) except -1:
        """`TensorStep` tells float32 and float64 from the other dtypes, but not those apart."""
        cdef list row = <list>self.rows[k]
        cdef int entry
        for entry in range(FDL_GRAD, COUNTER):
            if row[entry] is not None and row[entry].dtype is not dtype:
                return False
        return True

    cdef list params_on(self, Route route):
        cdef Py_ssize_t k
        return [self.params[k] for k in range(len(self.params)) if self.routes[k] == route]

    def default_params(self):
        return self.params_on(DEFAULT)

    def foreach_params(self):
        return self.params_on(FOREACH)

    def run_fused(self):
        """Advances the step counts on the FUSED route, and calls the optimizer's `_fused_step`.

        A parameter that is listed again starts another call, because it has another step count.
        """
        cdef list columns = [[] for _ in range(ROW_LENGTH)], row
        cdef set counter_ids = set()
        cdef Py_ssize_t k
        cdef int entry
        for k in range(len(self.params)):
            if self.routes[k] != FUSED:
                continue
            row = <list>self.rows[k]
            if self.has_overlaps and self.counts_steps:
                if id(row[COUNTER]) in counter_ids:
                    self.optimizer._fused_step(self.group, columns)
                    columns = [[] for _ in range(ROW_LENGTH)]
                    counter_ids.clear()
                counter_ids.add(id(row[COUNTER]))
            self.kernel_step.advance_counter(k)
            for entry in range(ROW_LENGTH):
                if row[entry] is not None:
                    (<list>columns[entry]).append(row[entry])
        if columns[FDL_PARAM]:
            self.optimizer._fused_step(self.group, columns)

    def store_new_states(self):
        """Gives the optimizer the new state for the kernels and for the fused kernel."""
        cdef Py_ssize_t k
        for k, state in self.new_states.items():
            if self.routes[k] in (KERNELS, FUSED):
                self.optimizer.state[self.params[k]].update(state)

    def run_kernels(self, double lr, double weight_decay):
        if self.rule is not None:
            self.kernel_step.run(self.rule, lr, weight_decay)

    def written_tensors(self):
        """The tensors that the kernels or the fused kernel write. Neither tells autograd of it."""
        cdef list written = [], row
        cdef Py_ssize_t k
        cdef int entry
        for k in range(len(self.params)):
            if self.routes[k] not in (KERNELS, FUSED):
                continue
            row = <list>self.rows[k]
            for entry in range(ROW_LENGTH):
                if entry != FDL_GRAD and row[entry] is not None:
                    written.append(row[entry])
        return written
