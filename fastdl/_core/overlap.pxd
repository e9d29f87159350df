from numpy cimport ndarray

from fastdl._core.views cimport View, byte_stride


# A view that a call reads or writes.
cdef struct Access:
    const View* view
    size_t low, high  # All of its bytes lie at addresses in [low, high).
    Py_ssize_t owner  # `owner` and `role` are the caller's labels for the view.
    int role
    bint written
    bint overlaps  # The result of the check.


# An interval of addresses, or of their remainders, that covers an access.
cdef struct Span:
    size_t low, high
    Access* access


# To use it, call `start_check`, then `add_access` for each view, and then `find_overlaps`.
cdef struct OverlapCheck:
    Access* accesses  # Written views fill it from the front, and read views from the back.
    Span* spans  # Twice `capacity`: the second half is scratch space for sorting.
    size_t capacity, written_count, read_count
    # How many written views the last check left in `spans`, in order of address. A model's
    # parameters seldom move, so starting from that order saves sorting them at every step.
    size_t sorted_count


cdef int allocate_check(OverlapCheck* check, size_t capacity) except -1
cdef void free_check(OverlapCheck* check) noexcept
cdef bint find_overlaps(OverlapCheck* check) except -1
cdef int overlapping_pair(OverlapCheck* check, Access** written, Access** other) except -1
cdef object overlap_error(str written_name, str other_name)

cdef bint views_overlap(const View* a, const View* b) except -1
cdef bint same_view(ndarray a, ndarray b) noexcept
cdef int check_apart(ndarray written, str name, ndarray other, str other_name) except -1


cdef inline Span bounds_of(const View* view) noexcept:
    """The addresses from the view's first byte to past its last; (0, 0) if it is empty."""
    cdef Span span = Span(<size_t>view.data, <size_t>view.data + view.itemsize, NULL)
    cdef Py_ssize_t extent
    cdef int axis
    for axis in range(view.ndim):
        if view.shape[axis] == 0:
            return Span(0, 0, NULL)
        extent = (view.shape[axis] - 1) * byte_stride(view, axis)
        if extent < 0:
            span.low += extent
        else:
            span.high += extent
    return span


cdef inline void start_check(OverlapCheck* check) noexcept:
    check.written_count = 0
    check.read_count = 0


cdef inline void add_access(
    OverlapCheck* check, const View* view, bint written, Py_ssize_t owner, int role
) noexcept:
    cdef Span bounds = bounds_of(view)
    cdef size_t place
    if bounds.low == bounds.high:
        return
    if written:
        place = check.written_count
        check.written_count += 1
    else:
        check.read_count += 1
        place = check.capacity - check.read_count
    check.accesses[place] = Access(
        view=view, low=bounds.low, high=bounds.high, owner=owner, role=role, written=written,
        overlaps=False,
    )


cdef inline size_t access_count(const OverlapCheck* check) noexcept:
    return check.written_count + check.read_count


cdef inline Access* access_at(const OverlapCheck* check, size_t index) noexcept:
    """Counts through the written views and then the read ones, each in the order of adding."""
    if index < check.written_count:
        return &check.accesses[index]
    return &check.accesses[check.capacity - 1 - (index - check.written_count)]
