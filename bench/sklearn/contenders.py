"""A scaler and an estimator at its default settings, fitted until the estimator stops."""

import functools
import importlib
import warnings

from bench.harness.contender import Calls, Contenders
from bench.harness.workload import Workload


def fit_pipeline(workload: Workload, module: str) -> Calls:
    from sklearn import datasets
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    warnings.simplefilter("ignore", ConvergenceWarning)
    X, y = getattr(datasets, workload.spec["data"])(return_X_y=True)
    estimator = getattr(importlib.import_module(module), workload.spec["estimator"])
    yield lambda: make_pipeline(StandardScaler(), estimator(random_state=0)).fit(X, y)


CONTENDERS: Contenders = {
    "Pipeline.fit": {
        "fastdl": functools.partial(fit_pipeline, module="fastdl.sklearn"),
        "scikit-learn": functools.partial(fit_pipeline, module="sklearn.neural_network"),
    },
}
