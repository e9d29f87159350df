cdef class Tree:
    cdef type container  # dict, list or tuple; None for a leaf.
    cdef tuple keys, children
    cdef str path
    cdef Py_ssize_t first, end  # The range of indices of the leaves below this node.

    cdef int collect(self, object value, list leaves, str root, object covers) except -1
    cdef int refuse_keys(self, dict value, str root) except -1
