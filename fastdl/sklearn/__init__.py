"""scikit-learn's multilayer perceptrons on fastdl's kernels: changing the import is enough."""

import threadpoolctl

from fastdl.sklearn.estimators import MLPClassifier, MLPRegressor
from fastdl.sklearn.threads import PoolController

__all__ = ["MLPClassifier", "MLPRegressor"]

threadpoolctl.register(PoolController)
