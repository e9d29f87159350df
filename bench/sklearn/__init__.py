"""The estimators inside a scikit-learn pipeline."""
