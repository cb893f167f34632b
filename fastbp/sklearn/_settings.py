"""The estimators' parameters, and their checks."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils._param_validation import InvalidParameterError

from fastbp_kernels.formulas.activations import ELEMENTWISE

from .. import Activation, Optimizer, _arguments
from .._adapting import QuasiNewton, dropout_rates


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """The keywords that both estimators have. All but the last three are scikit-learn's."""

    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    backend: str = "auto"
    dropout: Any = 0.0
    optimizer: Optimizer | QuasiNewton | None = None

    @property
    def _uses_lbfgs(self) -> bool:
        return (
            self.solver == "lbfgs"
            if self.optimizer is None
            else isinstance(self.optimizer, QuasiNewton)
        )

    @property
    def _rate_rule(self) -> str:
        """`learning_rate`, which only scikit-learn's own sgd heeds."""
        return self.learning_rate if self.solver == "sgd" and not self.optimizer else "constant"

    def _check_settings(self, activation: Any, hidden_layers: int) -> None:
        """With scikit-learn's kind of error and its opening words, which callers match on."""
        try:
            self._check_each(activation, hidden_layers)
        except (TypeError, ValueError) as error:
            opening = rf"The '\1' parameter of {type(self).__name__} must"
            raise InvalidParameterError(re.sub(r"^(\w+) must", opening, str(error))) from None

    def _check_each(self, activation: Any, hidden_layers: int) -> None:
        if not isinstance(activation, Activation):
            _arguments.one_of("activation", activation, ["logistic", *ELEMENTWISE])
        if not isinstance(self.optimizer, Optimizer | QuasiNewton | None):
            raise TypeError(f"optimizer must be one of fastbp's or None, got {self.optimizer!r}")
        _arguments.one_of("solver", self.solver, ["lbfgs", "sgd", "adam"])
        _arguments.one_of(
            "learning_rate", self.learning_rate, ["constant", "invscaling", "adaptive"]
        )
        for name in ("alpha", "power_t", "tol"):
            _arguments.non_negative(name, getattr(self, name))
        for name in ("validation_fraction", "beta_1", "beta_2"):
            _arguments.non_negative(name, getattr(self, name), below=1)
        for name in ("learning_rate_init", "epsilon"):
            _arguments.positive(name, getattr(self, name))
        unlimited = {"batch_size": "auto", "n_iter_no_change": math.inf}
        for name in ("max_iter", "max_fun", *unlimited):
            if name not in unlimited or getattr(self, name) != unlimited[name]:
                _arguments.whole(name, getattr(self, name), 1)
        for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping"):
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        if _arguments.non_negative("momentum", self.momentum) > 1:
            raise ValueError(f"momentum must be at most 1, got {self.momentum}")
        if dropout_rates(self.dropout, hidden_layers) and self._uses_lbfgs:
            raise ValueError("dropout must be 0 for the lbfgs solver, which needs a fixed cost")


def hidden_widths(given: Any) -> list[int]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if any(isinstance(width, numbers.Real) and width <= 0 for width in listed):
        raise ValueError(f"hidden_layer_sizes must be > 0, got {listed}.")
    return [_arguments.whole("each of hidden_layer_sizes", width, 1) for width in listed]
