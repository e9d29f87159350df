from fastdl._core.types import Array

def multiply(
    a: Array, b: Array, out: Array, strips: int, in_blocks: bool, by_rows: bool = False
) -> None: ...
