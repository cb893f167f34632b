"""Drop-in replacements for scikit-learn's MLPs, and estimators for raw tables.

`docs/scikit-learn.md` and `docs/tables.md` describe them.
"""

from typing import TYPE_CHECKING

from .._adapting import pickle_as_members_of
from ._estimators import MLPClassifier, MLPRegressor

if TYPE_CHECKING:
    from ._tabular.estimators import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

pickle_as_members_of(__name__, [MLPClassifier, MLPRegressor])

_TABULAR = "TabularClassifier", "TabularRegressor", "Features", "ScaledNumbers", "Blend"
"""The last three are not public, but a fitted estimator holds them."""


def __getattr__(name: str) -> type:
    """The tabular estimators are imported on first use, since only they need Babel."""
    if name not in _TABULAR:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._tabular import estimators, features

    classes = vars(features) | vars(estimators)
    globals().update({each: classes[each] for each in _TABULAR})
    pickle_as_members_of(__name__, [classes[each] for each in _TABULAR])
    found: type = classes[name]
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
