"""scikit-learn's multilayer perceptrons on fastdl's kernels: changing the import is enough."""

import threadpoolctl

from fastdl import _pickles
from fastdl.sklearn.estimators import MLPClassifier, MLPRegressor
from fastdl.sklearn.threads import PoolController

__all__ = ["MLPClassifier", "MLPRegressor"]

_pickles.publish(__name__, __all__)
threadpoolctl.register(PoolController)
