"""The rows of a whole `Pipeline.fit`, on data sets that come with scikit-learn."""

from bench.harness.workload import Workload

CLASSIFIER = {"estimator": "MLPClassifier", "data": "load_digits"}
REGRESSOR = {"estimator": "MLPRegressor", "data": "load_diabetes"}

WORKLOADS = [
    Workload("sklearn", "Pipeline.fit", "MLPClassifier on digits", CLASSIFIER, whole_job=True),
    Workload(
        "sklearn",
        "Pipeline.fit",
        "MLPRegressor on diabetes",
        REGRESSOR,
        kind="extra",
        whole_job=True,
    ),
]
