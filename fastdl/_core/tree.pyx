"""The nesting of lists, tuples and dicts that holds a model's arrays."""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject

cdef enum:
    MAX_DEPTH = 100


cdef class Tree:
    """Remembers how `example` nests, and pairs the leaves of anything that nests alike."""

    def __cinit__(self, example, str path="", Py_ssize_t first=0, int depth=0):
        cdef Tree child
        if depth > MAX_DEPTH:
            raise ValueError(f"containers nest over {MAX_DEPTH} deep; does one hold itself?")
        self.path = path
        self.first = first
        self.end = first
        if isinstance(example, dict):
            self.container = dict
            self.keys = tuple(example)
        elif isinstance(example, (list, tuple)):
            self.container = list if isinstance(example, list) else tuple
            self.keys = tuple(range(len(example)))
        else:
            self.end += 1
            return
        children = []
        for key in self.keys:
            child = Tree(example[key], f"{path}[{key!r}]", self.end, depth + 1)
            children.append(child)
            self.end = child.end
        self.children = tuple(children)

    def names(self, str root):
        """The name of each leaf for messages, such as params['W'][0]."""
        if self.container is None:
            return (root + self.path,)
        return tuple([name for child in self.children for name in child.names(root)])

    def flatten(self, value, str root, covers=()):
        """Lists the leaves of `value`. See `collect` for `covers`."""
        leaves = [None] * self.end
        self.collect(value, leaves, root, covers)
        return leaves

    def unflatten(self, leaves):
        """Puts a list of leaves into new containers."""
        if self.container is None:
            return leaves[self.first]
        values = [child.unflatten(leaves) for child in self.children]
        return dict(zip(self.keys, values)) if self.container is dict else self.container(values)

    cdef int collect(self, object value, list leaves, str root, object covers) except -1:
        """Stores the leaves of `value` in `leaves`. Messages call `value` by the name `root`.

        Where a container is expected, an instance of the types `covers` stands for all its leaves.
        """
        cdef PyObject* item
        cdef Py_ssize_t k
        if self.container is None:
            leaves[self.first] = value
        elif self.container is dict and isinstance(value, dict):
            if len(value) != len(self.keys):
                self.refuse_keys(dict(value), root)
            for k in range(len(self.keys)):
                item = PyDict_GetItemWithError(value, self.keys[k])
                if not item:
                    self.refuse_keys(dict(value), root)
                (<Tree>self.children[k]).collect(<object>item, leaves, root, covers)
        elif self.container is not dict and isinstance(value, (list, tuple)):
            if len(value) != len(self.keys):
                raise ValueError(
                    f"{root}{self.path} has {len(value)} items, but {len(self.keys)} are expected"
                )
            for k in range(len(self.keys)):
                (<Tree>self.children[k]).collect(value[k], leaves, root, covers)
        elif isinstance(value, covers):
            for k in range(self.first, self.end):
                leaves[k] = value
        else:
            raise TypeError(
                f"{root}{self.path} must be a {self.container.__name__} of {len(self.keys)}, "
                f"not {type(value).__name__}"
            )
        return 0

    cdef int refuse_keys(self, dict value, str root) except -1:
        name = root + self.path
        expected = set(self.keys)
        missing = [key for key in self.keys if key not in value]
        extra = [key for key in value if key not in expected]
        faults = [f"lacks the keys {missing}"] if missing else []
        faults += [f"has the unexpected keys {extra}"] if extra else []
        message = f"{name} {' and '.join(faults)}"
        # Backpropagation code often names the gradient of "W" as "dW".
        if missing and {f"d{key}" for key in missing} <= set(extra):
            message += f'; pass {{key: {name}["d" + key] for key in params{self.path}}}'
        raise ValueError(message)
