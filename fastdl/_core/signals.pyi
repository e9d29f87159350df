from collections.abc import Callable
from types import FrameType

def python_handlers() -> dict[int, Callable[[int, FrameType | None], object]]: ...
def replace_python_handler(
    number: int, handler: Callable[[int, FrameType | None], object]
) -> None: ...
