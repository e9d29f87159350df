"""Finds the written views that share memory with other views, without comparing every pair.

The check has three stages, and each looks only at what the stage before it could not clear.

1. Views whose ranges of addresses are disjoint share nothing. That clears an ordinary model.
2. The columns or blocks of one array have interleaved addresses, but disjoint remainders modulo
   the array's row stride. Sorting by remainders clears those.
3. What is left is compared exactly, in a time that is at most linear in its number of values.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from fastdl._core.views cimport (
    array_over,
    describe_array,
    same_elements,
    stride_length,
    value_count,
)

import numpy as np

cnp.import_array()

# NumPy's exact test is exponential in the worst case; slices of real arrays need far fewer tries.
MAX_WORK = 100_000

cdef enum:
    INSERTION_SORT_LIMIT = 12
    # Splitting takes about one round for each axis. The limit bounds the time on any input.
    MAX_SPLIT_DEPTH = 16
    # Comparing one pair of views takes about as long as marking this many values.
    VALUES_PER_PAIR = 1000
    # With no more views than this, comparing the pairs is always the quicker way.
    FEW_VIEWS = 8


cdef int allocate_check(OverlapCheck* check, size_t capacity) except -1:
    check.accesses = <Access*>PyMem_Malloc(capacity * (sizeof(Access) + 2 * sizeof(Span)))
    if not check.accesses:
        raise MemoryError
    check.spans = <Span*>(check.accesses + capacity)
    check.capacity = capacity
    check.sorted_count = 0
    start_check(check)
    return 0


cdef void free_check(OverlapCheck* check) noexcept:
    PyMem_Free(check.accesses)


cdef bint find_overlaps(OverlapCheck* check) except -1:
    """Sets `overlaps` on each access that is part of an overlap, and tells whether any is.

    Views that are only read may share memory with each other.
    """
    cdef size_t count = access_count(check), k
    if ranges_are_disjoint(check):
        return False
    check.sorted_count = 0
    for k in range(count):
        check.spans[k].access = access_at(check, k)
    check_cluster(check.spans, count, check.spans + check.capacity, 0)
    for k in range(check.written_count):
        if check.accesses[k].overlaps:
            return True
    return False


cdef int overlapping_pair(OverlapCheck* check, Access** written, Access** other) except -1:
    """After `find_overlaps` has found some, gives a written view and a view that it overlaps."""
    cdef size_t first, second
    for first in range(check.written_count):
        written[0] = access_at(check, first)
        if not written[0].overlaps:
            continue
        for second in range(first + 1, access_count(check)):
            other[0] = access_at(check, second)
            if other[0].overlaps and views_overlap(written[0].view, other[0].view):
                return 0
    raise RuntimeError("an array changed while it was being checked")


cdef object overlap_error(str written_name, str other_name):
    return ValueError(
        f"{written_name} is written in place, but shares memory with {other_name}; "
        "give each its own memory, and list a shared array only once"
    )


# Two views.

cdef bint views_overlap(const View* a, const View* b) except -1:
    cdef Span first = bounds_of(a), second = bounds_of(b)
    if first.low >= second.high or second.low >= first.high:
        return False
    arrays = array_over(a, cnp.NPY_VOID), array_over(b, cnp.NPY_VOID)
    try:
        return np.shares_memory(*arrays, max_work=MAX_WORK)
    except RuntimeError:  # NumPy's TooHardError. Assuming an overlap is the safe answer.
        return True


cdef int check_apart(ndarray written, str name, ndarray other, str other_name) except -1:
    cdef View a = describe_array(written), b = describe_array(other)
    if views_overlap(&a, &b):
        raise overlap_error(name, other_name)
    return 0


cdef bint same_view(ndarray a, ndarray b) noexcept:
    """Whether two arrays show the same memory, index by index, as the same dtype."""
    cdef View first = describe_array(a), second = describe_array(b)
    return same_elements(&first, &second) and cnp.PyArray_EquivArrTypes(a, b)


# Stage 1: ranges of addresses.

cdef bint ranges_are_disjoint(OverlapCheck* check) noexcept:
    cdef Span* spans = check.spans
    cdef size_t count = check.written_count, k
    if check.sorted_count != count:
        for k in range(count):
            spans[k].access = &check.accesses[k]
        check.sorted_count = count
    cover_addresses(spans, count)
    if not is_ascending_and_disjoint(spans, count):
        sort_spans(spans, count, spans + check.capacity)
        if not is_ascending_and_disjoint(spans, count):
            return False
    for k in range(check.capacity - check.read_count, check.capacity):
        if meets_a_span(&check.accesses[k], spans, count):
            return False
    return True


cdef inline void cover_addresses(Span* spans, size_t count) noexcept:
    cdef size_t k
    for k in range(count):
        spans[k].low = spans[k].access.low
        spans[k].high = spans[k].access.high


cdef inline bint is_ascending_and_disjoint(const Span* spans, size_t count) noexcept:
    cdef size_t k
    for k in range(1, count):
        if spans[k].low < spans[k - 1].high:
            return False
    return True


cdef inline bint meets_a_span(const Access* access, const Span* spans, size_t count) noexcept:
    """A binary search among spans that are ascending and disjoint."""
    cdef size_t half
    if not count:
        return False
    while count > 1:  # Finds the last span that starts before the access ends.
        half = count // 2
        spans += half if spans[half].low < access.high else 0
        count -= half
    return spans.low < access.high and access.low < spans.high


cdef void sort_spans(Span* spans, size_t count, Span* scratch) noexcept:
    """A merge sort by `low`. C's qsort would call a function for every comparison."""
    cdef size_t half = count // 2, left = 0, right = half, k, place
    cdef Span moved
    if count <= INSERTION_SORT_LIMIT:
        for k in range(1, count):
            moved = spans[k]
            place = k
            while place and spans[place - 1].low > moved.low:
                spans[place] = spans[place - 1]
                place -= 1
            spans[place] = moved
        return
    sort_spans(spans, half, scratch)
    sort_spans(spans + half, count - half, scratch)
    memcpy(scratch, spans, half * sizeof(Span))
    while left < half:
        place = left + right - half
        if right < count and spans[right].low < scratch[left].low:
            spans[place] = spans[right]
            right += 1
        else:
            spans[place] = scratch[left]
            left += 1


# Stage 2: remainders of addresses.

cdef int check_cluster(Span* spans, size_t count, Span* scratch, int depth) except -1:
    """Splits views into smaller clusters that cannot overlap each other, and checks each."""
    cdef size_t start = 0, end
    if count < 2 or not any_written(spans, count):
        return 0
    if depth == MAX_SPLIT_DEPTH or not find_split(spans, count, scratch):
        return compare_exactly(spans, count)
    while start < count:
        end = start + first_cluster_size(spans + start, count - start)
        check_cluster(spans + start, end - start, scratch, depth + 1)
        start = end
    return 0


cdef bint any_written(const Span* spans, size_t count) noexcept:
    cdef size_t k
    for k in range(count):
        if spans[k].access.written:
            return True
    return False


cdef size_t first_cluster_size(const Span* spans, size_t count) noexcept:
    """How many of the sorted spans come before the first gap."""
    cdef size_t reach = spans[0].high, size = 1
    while size < count and spans[size].low < reach:
        reach = max(reach, spans[size].high)
        size += 1
    return size


cdef bint find_split(Span* spans, size_t count, Span* scratch) noexcept:
    """Tries addresses, then remainders, until the sorted spans have a gap. Tells if they do."""
    cdef size_t period
    cover_addresses(spans, count)
    sort_spans(spans, count, scratch)
    if first_cluster_size(spans, count) < count:
        return True
    period = next_period(spans, count, 0)
    while period:
        if cover_remainders(spans, count, period, scratch):
            if first_cluster_size(spans, count) < count:
                return True
        period = next_period(spans, count, period)
    return False


cdef size_t greatest_common_divisor(size_t a, size_t b) noexcept:
    while b:
        a, b = b, a % b
    return a


cdef size_t next_period(const Span* spans, size_t count, size_t period) noexcept:
    """The largest divisor of `period` that also divides the longest stride which `period` does not.

    After 0 comes the longest stride of all. The result is 0 once `period` divides every stride.
    """
    cdef size_t longest = 0, stride, k
    cdef const View* view
    cdef int axis
    for k in range(count):
        view = spans[k].access.view
        for axis in range(view.ndim):
            stride = stride_length(view, axis)
            if view.shape[axis] > 1 and (not period or stride % period):
                longest = max(longest, stride)
    return greatest_common_divisor(period, longest) if longest else 0


cdef bint cover_remainders(Span* spans, size_t count, size_t period, Span* scratch) noexcept:
    """Makes the spans cover their views' addresses modulo `period`, and sorts them.

    Remainders lie on a circle, which this cuts open at a gap. False means that there is no gap.
    """
    cdef size_t wrapped_reach = 0, stride, k
    cdef const View* view
    cdef int axis
    for k in range(count):
        view = spans[k].access.view
        spans[k].low = spans[k].access.low % period
        spans[k].high = spans[k].low + view.itemsize
        for axis in range(view.ndim):
            stride = stride_length(view, axis)
            spans[k].high += (view.shape[axis] - 1) * (stride % period)
        if spans[k].high > period:
            wrapped_reach = max(wrapped_reach, spans[k].high - period)
    sort_spans(spans, count, scratch)

    # A span that runs past `period` wraps around to 0. The spans that it overlaps there are shifted
    # up by one period, so that they sort after it.
    for k in range(count):
        if spans[k].low >= wrapped_reach:
            if k:
                sort_spans(spans, count, scratch)
            return True
        wrapped_reach = max(wrapped_reach, spans[k].high)
        spans[k].low += period
        spans[k].high += period
    return False


# Stage 3: exact comparison.

cdef int compare_exactly(Span* spans, size_t count) except -1:
    cdef double values = 0, pairs = <double>count * (count - 1) / 2
    cdef size_t k
    for k in range(count):
        values += value_count(spans[k].access.view)
    if count <= FEW_VIEWS or pairs * VALUES_PER_PAIR <= values:
        return compare_pairs(spans, count)
    return compare_by_marking(spans, count)


cdef int compare_pairs(Span* spans, size_t count) except -1:
    cdef Access* a
    cdef Access* b
    cdef size_t first, second
    for first in range(count):
        for second in range(first):
            a = spans[first].access
            b = spans[second].access
            if (a.written or b.written) and views_overlap(a.view, b.view):
                a.overlaps = b.overlaps = True
    return 0


cdef int compare_by_marking(Span* spans, size_t count) except -1:
    """Counts the uses of each cell of memory, in a map that has one byte for each cell."""
    cdef size_t low = spans[0].access.low, high = 0, cell_bytes = 0, k
    cdef const View* view
    cdef int axis
    for k in range(count):
        low = min(low, spans[k].access.low)
        high = max(high, spans[k].access.high)
    for k in range(count):
        view = spans[k].access.view
        cell_bytes = greatest_common_divisor(cell_bytes, view.itemsize)
        cell_bytes = greatest_common_divisor(cell_bytes, <size_t>view.data - low)
        for axis in range(view.ndim):
            if view.shape[axis] > 1:
                cell_bytes = greatest_common_divisor(cell_bytes, stride_length(view, axis))

    # A cell holds 0 if no view writes it, 1 if a single view writes it, and 2 if views overlap.
    uses = np.zeros((high - low) // cell_bytes, np.uint8)
    cells = [cells_of(spans[k].access.view, uses, low, cell_bytes) for k in range(count)]
    for k in range(count):
        if spans[k].access.written:
            cells[k][...] = np.minimum(cells[k] + 1, 2)
    for k in range(count):
        if not spans[k].access.written:
            cells[k][cells[k] == 1] = 2
    for k in range(count):
        spans[k].access.overlaps = cells[k].max() == 2
    return 0


cdef object cells_of(const View* view, object uses, size_t low, Py_ssize_t cell_bytes):
    """The entries of `uses`, a map of the memory from `low` on, that stand for the view's bytes."""
    cdef int axis
    shape = [view.itemsize // cell_bytes]
    strides = [1]
    for axis in reversed(range(view.ndim)):
        if view.shape[axis] > 1 and view.strides[axis]:
            shape.insert(0, view.shape[axis])
            strides.insert(0, byte_stride(view, axis) // cell_bytes)
    offset = (<size_t>view.data - low) // cell_bytes
    return np.ndarray(shape, np.uint8, uses, offset, strides)
