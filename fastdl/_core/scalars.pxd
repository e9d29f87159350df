cpdef double check_real(object value, str name) except? -1
cpdef double check_non_negative(object value, str name) except? -1
cpdef double check_positive(object value, str name) except? -1
cpdef double check_below_one(object value, str name) except? -1
cpdef double check_unit_interval(object value, str name) except? -1
cpdef object check_rate(object value, str name)
cpdef Py_ssize_t check_integer(object value, str name, Py_ssize_t least) except? -1
cpdef bint check_flag(object value, str name) except -1
