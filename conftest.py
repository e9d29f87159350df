import numpy as np
import pytest

import fastdl


@pytest.fixture(autouse=True)
def _names_in_docstrings(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(fastdl=fastdl, np=np, folder=request.getfixturevalue("tmp_path"))
