from numpy cimport ndarray


cpdef ndarray lossless_array(object value, str name)
