cpdef double finite(object value, str name) except? -1
cpdef double non_negative(object value, str name) except? -1
cpdef double positive(object value, str name) except? -1
cpdef double fraction(object value, str name) except? -1
cpdef double proportion(object value, str name) except? -1
cpdef object rate(object value, str name)
cpdef Py_ssize_t integer(object value, str name, Py_ssize_t least) except? -1
cpdef bint flag(object value, str name) except -1
