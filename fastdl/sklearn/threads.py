"""Lets `threadpoolctl.threadpool_limits` reach fastdl's pool, as it reaches a BLAS."""

from threadpoolctl import LibController

import fastdl


class PoolController(LibController):  # type: ignore[misc]
    user_api = internal_api = "fastdl"
    filename_prefixes = ("runtime.",)
    check_symbols = ("fdl_get_threads",)

    def get_num_threads(self) -> int:
        return fastdl.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        fastdl.set_num_threads(num_threads)

    def get_version(self) -> str:
        return fastdl.__version__
