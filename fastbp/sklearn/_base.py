"""What the classifier and the regressor share: how they are fitted."""

import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import validate_data

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.backend import on_host
from fastbp_kernels.engine import Rows
from fastbp_kernels.formulas.losses import LOSSES, TermwiseLoss
from fastbp_kernels.graph.slots import uniform

from .. import History, Optimizer, _adapting
from .._adapting import Given, LossLike, QuasiNewton, dropout_rates, unmasked, weight_divisor
from ._conventions import Batching, Solver, batch_mean, conventional_loss, scipy_lbfgs
from ._fitted import ACCEPTED, Fitted
from ._settings import hidden_widths

_OUTPUTS = {"logistic": "logistic", "cross_entropy": "softmax", "poisson": "exp"}


class BaseMLP(Fitted):
    hidden_layer_sizes: Any

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train, from new weights unless `warm_start` is set.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
        X_val, y_val, sample_weight_val : array-like, optional
            With `early_stopping`, these take the place of a random split.

        Returns
        -------
        self
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together")
        if X_val is not None and not (self.early_stopping and not self._uses_lbfgs):
            raise ValueError("X_val needs early_stopping=True, and the sgd or adam solver")
        X_val, y_val = unmasked("X_val", X_val), unmasked("y_val", y_val)
        validation = None if X_val is None else (X_val, y_val, sample_weight_val)
        return self._guarded(lambda: self._fit(X, y, sample_weight, validation, incremental=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _takes_steps(self) -> bool:
        if self._uses_lbfgs:
            raise AttributeError(
                "partial_fit is only available for stochastic optimizers. lbfgs is not stochastic."
            )
        return True

    def _guarded(self, fit: Callable[[], None]) -> Self:
        """Bad input leaves the estimator as it was."""
        before = self.__dict__.copy()
        try:
            fit()
        except (TypeError, ValueError):
            self.__dict__.clear()
            self.__dict__.update(before)
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, validation: Any, incremental: bool) -> None:
        hidden = hidden_widths(self.hidden_layer_sizes)
        self._check_settings(self.activation, len(hidden))
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        afresh = not (hasattr(self, "coefs_") and (self.warm_start or incremental))
        X, y = unmasked("X", X), unmasked("y", y)
        X, y = validate_data(self, X, y, reset=afresh, multi_output=True, **ACCEPTED)
        targets, n_outputs, loss = self._targets(y, afresh and not incremental, incremental)
        rows = Rows(X, targets, self._row_weights(y, checked_weights(sample_weight, X)))
        if not (incremental and hasattr(self, "_random_state")):
            self._random_state = check_random_state(self.random_state)
        if afresh:
            self.out_activation_ = (
                _OUTPUTS.get(loss, "identity") if isinstance(loss, str) else "identity"
            )
            self._initialize(targets, [X.shape[1], *hidden, n_outputs], X.dtype)
        self._prepare_network(X, n_outputs, loss, keeps_state=incremental and not afresh)
        if validation is not None:
            X_val, y_val = validate_data(
                self, *validation[:2], reset=False, multi_output=True, **ACCEPTED
            )
            validation = X_val, y_val, checked_weights(validation[2], X_val)
        elif self.early_stopping and not self._uses_lbfgs:
            rows, validation = self._split(rows, y)

        try:
            if self._uses_lbfgs:
                self._minimise(rows, self._conventional(loss))
            else:
                self._descend(rows, self._conventional(loss), validation, incremental)
        except FloatingPointError as error:
            raise ValueError(
                "Solver produced non-finite parameter weights. The input data may contain "
                "large values: standardise X and y, or lower learning_rate_init"
            ) from error
        finally:
            self._publish()

    def _initialize(self, y: Array, layer_units: list[int], dtype: np.dtype[Any]) -> None:
        """Subclasses override this and `_init_coef`, so both have scikit-learn's signatures."""
        drawn = [self._init_coef(n_in, n_out, dtype) for n_in, n_out in pairwise(layer_units)]
        self.coefs_, self.intercepts_ = [W for W, _ in drawn], [b for _, b in drawn]
        self.n_iter_, self.t_, self._stalled = 0, 0, 0
        self.n_layers_, self.n_outputs_ = len(layer_units), layer_units[-1]
        curves = "loss_curve_", "validation_scores_", "validation_loss_curve_"
        for name in (*curves, "best_validation_score_", "best_loss_"):
            self.__dict__.pop(name, None)

    def _init_coef(self, fan_in: int, fan_out: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        bound = np.sqrt((2 if self.activation == "logistic" else 6) / (fan_in + fan_out))
        W, b = np.empty((fan_in, fan_out), dtype), np.empty(fan_out, dtype)
        for array in (W, b):
            uniform(bound)(self._random_state, array.ravel())
        return W, b

    def _prepare_network(self, X: Array, n_outputs: int, loss: LossLike, keeps_state: bool) -> None:
        """A network with the current coefficients. The one before it stays as it is."""
        attributes = self._attributes()
        if keeps_state and self._is_as_published(attributes) and self._network.loss == loss:
            network = self._network.to(self.backend)  # Many times quicker than building one.
        else:
            network = attributes.network(self.backend, loss)
        plan, ends = _adapting.plan_of(network), (X.shape[1], n_outputs)
        if (found := (plan.n_in, plan.n_out)) != ends:
            raise ValueError(f"to go on training, X and y must have widths {found}, got {ends}")
        # Pruned coefficients have no use for the optimizer's state.
        if keeps_state and hasattr(self, "_rate") and self._network.layers == network.layers:
            _adapting.take_over_training(network, self._network)
        else:
            self._rate = float(self.learning_rate_init)
            if dropout_rates(self.dropout, len(network.layers) - 2):
                _adapting.reseed(network, self._random_state.randint(2**31))
        self._network = network

    def _conventional(self, loss: LossLike) -> TermwiseLoss | None:
        """The loss as scikit-learn takes it, or None for the network's own."""
        plan = _adapting.plan_of(self._network)
        formula = LOSSES[loss] if isinstance(loss, str) and loss in LOSSES else plan.loss
        if not isinstance(formula, TermwiseLoss):
            return None
        return conventional_loss(formula, plan.output, plan.dtype)

    def _split(self, rows: Rows, y: Array) -> tuple[Rows, tuple[Any, ...]]:
        kept, held = train_test_split(
            np.arange(rows.X.shape[0]),
            test_size=self.validation_fraction,
            random_state=self._random_state,
            stratify=self._strata(rows.y),
        )
        if len(held) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of "
                "your dataset."
            )
        X_val, _, weights, _ = rows.select(held)
        return rows.select(kept), (X_val, y[held], weights)

    def _minimise(self, rows: Rows, loss: TermwiseLoss | None) -> None:
        network, count = self._network, rows.X.shape[0]
        # If the rows weigh nothing, `mean_cost` says so.
        l2 = self.alpha / (count if rows.weights is None else rows.weights.sum() or 1)
        mean_cost = _adapting.mean_cost(network, Given(*rows), loss, l2)
        offset = batch_mean(self._constant_terms(rows.y), rows.weights, slice(None), count)

        def objective() -> tuple[Array, float]:
            flat, cost = mean_cost()
            return flat, cost + offset

        if isinstance(self.optimizer, QuasiNewton):
            history = network.minimize(
                lambda: _adapting.as_gradients(network, *objective()),
                self.optimizer,
                steps=self.max_iter,
                progress_bar=False,
            )
            self.n_iter_, cost = len(history.loss), objective()[1]
            problem = (
                "the limit is reached" if history.reason in ("epochs", "evaluations") else None
            )
        else:
            limits = {"maxiter": self.max_iter, "maxfun": self.max_fun, "gtol": self.tol}
            result = scipy_lbfgs(network, objective, **limits)
            self.n_iter_, cost = int(result.nit), float(result.fun)
            problem = result.message if result.status else None
        penalty = l2 / 2 * sum(float((on_host(W) ** 2).sum()) for W in network.weights)
        self.loss_ = (cost - penalty) / self._loss_divisor() + penalty
        if problem:
            message = f"lbfgs failed to converge after {self.n_iter_} iteration(s): {problem}"
            warnings.warn(message, ConvergenceWarning, stacklevel=6)

    def _descend(
        self, rows: Rows, loss: TermwiseLoss | None, validation: Any, incremental: bool
    ) -> None:
        network, count, alpha = self._network, rows.X.shape[0], self.alpha
        if rows.weights is not None and (divisor := weight_divisor(abs(rows.weights).max())) != 1:
            rows, alpha = rows._replace(weights=rows.weights / divisor), alpha / divisor
        size = 200 if self.batch_size == "auto" else int(self.batch_size)
        if size > count and self.batch_size != "auto":
            message = "Got `batch_size` less than 1 or larger than sample size. It is going to be "
            warnings.warn(f"{message}clipped to the {count} samples", stacklevel=6)
        batching = Batching(count, size, rows.weights, self._random_state)
        constants = self._constant_terms(rows.y)
        validation_loss = validation and self._validation_loss(loss, *validation)
        # As in scikit-learn, a warm start that never beats the best score keeps its last weights.
        best: Array | None = None
        self._start_records(validates=validation is not None)

        def after_epoch(history: History) -> bool:
            """scikit-learn's records, its changes of rate, and its rule for stopping."""
            nonlocal best
            offset = batch_mean(constants, rows.weights, batching.order, size)
            batching.end_epoch()
            self.loss_ = history.loss[-1] + offset
            self.loss_curve_.append(self.loss_)
            self.n_iter_, self.t_ = len(history.loss), self.t_ + count
            self._say(f"Iteration {self.n_iter_}, loss = {self.loss_:.8f}")
            if validation:
                self.validation_loss_curve_.append(validation_loss())
            if self._record(validation) and validation:
                best = _adapting.parameters_of(network)
            if self._rate_rule == "invscaling":
                self._rate = self.learning_rate_init / (self.t_ + 1) ** self.power_t
            return bool(self._stalled > self.n_iter_no_change and self._gives_up())

        history = _adapting.fit(
            network,
            Given(*rows),
            epochs=1 if incremental else self.max_iter,
            batch_size=size,
            optimizer=self._solver(alpha, batching),
            loss=loss,
            l2=alpha,
            dropout=self.dropout,
            epoch_order=batching.epoch_order if self.shuffle else None,
            callback=after_epoch,
            callback_may_edit_rows=False,
        )
        if best is not None:
            _adapting.set_flat_parameters(network, best)
        if not (history.stopped_early or incremental):
            message = (
                f"Stochastic Optimizer: Maximum iterations ({self.max_iter}) reached and the "
                "optimization hasn't converged yet."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=6)

    def _validation_loss(
        self, loss: TermwiseLoss | None, X: Array, y: Array, weights: Array
    ) -> Callable[[], float]:
        """In the units of `loss_`, without the penalty or rows with a label that is not known."""
        if not (known := self._is_known(y)).all():
            X, y, weights = X[known], y[known], None if weights is None else weights[known]
        targets, _, _ = self._targets(y, learns=False, incremental=True)
        mean_cost = _adapting.mean_cost(self._network, Given(X, targets, weights), loss, l2=0)
        offset = batch_mean(self._constant_terms(targets), weights, slice(None), len(targets))
        return lambda: mean_cost()[1] / self._loss_divisor() + offset

    def _solver(self, alpha: float, batching: Batching) -> Solver:
        given = self.optimizer if isinstance(self.optimizer, Optimizer) else None
        return Solver(
            given=given,
            learning_rate=given.learning_rate if given else self._rate,
            current_rate=lambda: self._rate,
            clip_norm=given.clip_norm if given else None,
            adam=self.solver == "adam",
            alpha=alpha,
            outputs=self._loss_divisor(),
            momentum=self.momentum,
            nesterov=self.nesterovs_momentum,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            batching=batching if getattr(self, "class_weight", None) is None else None,
        )

    def _start_records(self, validates: bool) -> None:
        """New lists, which carry on any from before."""
        stored = self.__dict__
        self.loss_curve_: list[float] = list(stored.get("loss_curve_", []))
        scores, best_score, best_loss = (
            stored.get(name)
            for name in ("validation_scores_", "best_validation_score_", "best_loss_")
        )
        losses = list(stored.get("validation_loss_curve_") or [])
        self.validation_loss_curve_: Any = losses if validates else None
        self._stalled = stored.get("_stalled", 0)
        self.t_ = stored.get("t_", 0)
        self.validation_scores_: Any = list(scores or []) if validates else None
        self.best_validation_score_: Any = (
            (-np.inf if best_score is None else best_score) if validates else None
        )
        self.best_loss_: Any = None if validates else np.inf if best_loss is None else best_loss

    def _record(self, validation: Any) -> bool:
        """Count the epochs that gain less than `tol`. Returns whether this is the best so far."""
        if validation is None:
            gain, self.best_loss_ = self.best_loss_ - self.loss_, min(self.best_loss_, self.loss_)
        else:
            X, y, weights = validation
            score = self._score(self._network.predict(X), y, weights)
            self.validation_scores_.append(score)
            self._say(f"Validation score: {score:f}")
            gain = score - self.best_validation_score_
            self.best_validation_score_ = max(self.best_validation_score_, score)
        self._stalled = self._stalled + 1 if gain < self.tol else 0
        return bool(gain > 0)

    def _gives_up(self) -> bool:
        news = f"No improvement of more than tol={self.tol:f} for {self.n_iter_no_change} epochs."
        if self._rate_rule == "adaptive" and self._rate > 1e-6:
            self._rate, self._stalled = self._rate / 5, 0
            self._say(f"{news} Setting learning rate to {self._rate:f}")
            return False
        self._say(f"{news} Stopping.")
        return True

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line)

    def _targets(self, y: Any, learns: bool, incremental: bool) -> tuple[Array, int, LossLike]:
        """y as the core takes it, the number of outputs, and the loss."""
        raise NotImplementedError

    def _score(self, outputs: Array, y: Array, weights: Array) -> float:
        raise NotImplementedError

    def _is_known(self, y: Array) -> Array | np.bool:
        return np.True_

    def _row_weights(self, y: Array, sample_weight: Array | None) -> Array | None:
        return sample_weight

    def _strata(self, targets: Array) -> Array | None:
        return None

    def _loss_divisor(self) -> int:
        return 1

    def _constant_terms(self, targets: Array) -> Array | None:
        """What each row adds to the reported loss, whatever is predicted for it."""
        return None


def checked_weights(sample_weight: Any, X: AnyArray) -> AnyArray:
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(X.shape[0], sample_weight)
    sample_weight = unmasked("sample_weight", sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != X.shape[:1]:
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {X.shape[:1]}!")
    return weights
