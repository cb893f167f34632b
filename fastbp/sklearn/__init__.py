"""Drop-in replacements for scikit-learn's MLPs, and estimators for raw tables.

`docs/scikit-learn.md` and `docs/tables.md` describe them.
"""

from typing import TYPE_CHECKING

from ._estimators import MLPClassifier, MLPRegressor

if TYPE_CHECKING:
    from ._tabular.estimators import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

# Pickles name a class by its module, and private modules are free to move.
MLPClassifier.__module__ = MLPRegressor.__module__ = __name__

_TABULAR = "TabularClassifier", "TabularRegressor", "Features", "ScaledNumbers", "Blend"
"""The last three are not public, but a fitted estimator holds them."""


def __getattr__(name: str) -> type:
    """The tabular estimators are imported on first use, since only they need Babel."""
    if name not in _TABULAR:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._tabular import estimators, features

    classes = vars(features) | vars(estimators)
    for each in _TABULAR:
        classes[each].__module__, globals()[each] = __name__, classes[each]
    found: type = classes[name]
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
