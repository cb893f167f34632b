"""Drop-in replacements for scikit-learn's MLPs. `docs/scikit-learn.md` lists the differences."""

from ._estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
