"""A plain trainer in float64, written from the manual: one step at a time, with no shortcuts.

It shares only fastbp's random draws. It leaves line searches to `Network.minimize`, one iteration
to a call and on its own gradients, since `test_quasi_newton` checks those by themselves.
"""

import copy
import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_softmax, softmax

import fastbp
from fastbp_kernels.formulas import dropout

from .plain_soap import PlainSoap


class TooCloseToCall(Exception):
    """Rounding could decide which epoch is the best."""


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    mask: np.ndarray | None = None

    def select(self, rows):
        return Data(*(None if array is None else array[rows] for array in self))


class Reference:
    """A copy of a new network of tanh layers. `parameters` and `frozen` are as a network's."""

    def __init__(self, network):
        self.parameters = {name: array.copy() for name, array in network.parameters.items()}
        self.frozen, self.loss, self.output = [], network.loss, network.output
        self.depth, self.random = len(network.weights), network._model.progress.random
        self._permutation, self._searcher = network._backend.permutation, network.to("numpy")
        self.restart()

    def __deepcopy__(self, memo):
        twin = copy.copy(self)
        for name in vars(self).keys() - {"_permutation"}:
            setattr(twin, name, copy.deepcopy(getattr(self, name)))
        return twin

    def restart(self):
        self.kind, self.clocks = None, {}
        self._use(None)

    def freeze(self, names):
        if self.kind is fastbp.SOAP and set(names) != set(self.frozen):
            self._use(None)
        self.frozen = self._searcher.frozen = names

    def take_rounding_of(self, network):
        """Line searches magnify a difference, so it must not grow from call to call."""
        for name, array in network.parameters.items():
            if self.own and np.array_equal(self.average[name], self.parameters[name]):
                self.average[name] = array.copy()
            self.parameters[name] = array.copy()

    def predict(self, X):
        return self._forward(self.parameters, X)[1]

    def cost(self, theta, data, divisor, loss=None, l2=0, keeps=None):
        """J, and its gradient by name."""
        inputs, A, Z, slopes = self._forward(theta, data.X, keeps)
        L, D = _loss_and_delta(loss or self.loss, self.output, Z, A, data.y, data.mask)
        cost, D, gradient = data.weights @ L / divisor, D * data.weights[:, None] / divisor, {}
        for i in reversed(range(self.depth)):
            W = theta[f"weights.{i}"]
            gradient[f"weights.{i}"], gradient[f"biases.{i}"] = D.T @ inputs[i] + l2 * W, D.sum(0)
            cost += l2 / 2 * (W**2).sum() * (f"weights.{i}" not in self.frozen)
            D = D @ W * slopes[i]
        return cost, {name: g * (name not in self.frozen) for name, g in gradient.items()}

    def mean_cost(self, data, loss=None, l2=0):
        return self.cost(self.parameters, data, data.weights.sum(), loss, l2)

    def step(self, gradient, optimizer):
        self._use(optimizer)
        self.own = None
        self._update(self.parameters, gradient, optimizer, 0)
        self._tick(optimizer)

    def epoch(self, data, optimizer, loss, l2, batch_size, shuffle, rates, average, has_chunks):
        """Returns the epoch's loss."""
        self._use(optimizer)
        count, size = len(data.X), batch_size or len(data.X)
        order = np.arange(count)
        if shuffle and size < count:
            order = self._permutation(order, int(self.random.integers(2**62)))
        key = int(self.random.integers(dropout.KEYS)) if any(rates) else 0
        theta = self._unaveraged() if average else self.parameters
        batches, total = [order[i : i + size] for i in range(0, count, size)], 0
        for i, rows in enumerate(batches):
            keeps = self._keeps(len(rows), rates, (key + i) % dropout.KEYS)
            divisor = len(rows) * data.weights.mean()
            cost, gradient = self.cost(theta, data.select(rows), divisor, loss, l2, keeps)
            self._update(theta, gradient, optimizer, 0 if has_chunks else i / len(batches))
            total += cost * len(rows) / count
            if average:
                self.averaged_steps += 1
                share = (1 - average) / (1 - average**self.averaged_steps)
                for name in self._learning():
                    self.parameters[name] += share * (theta[name] - self.parameters[name])
        self.own = theta if average else None
        self.average = copy.deepcopy(self.parameters)
        self._tick(optimizer)
        return total

    def iteration(self, objective, optimizer):
        """One line search. Returns the cost after it, or else why it ended, and its trials."""
        searcher, calls = self._searcher.to("numpy"), []

        def gradients():
            cost, g = objective(dict(searcher.parameters))
            calls.append(np.concatenate([a.ravel() for a in searcher.parameters.values()]))
            arrays = ([g[f"{kind}.{i}"] for i in range(self.depth)] for kind in KINDS)
            return fastbp.Gradients(cost, *arrays)

        searcher.parameters.update(self.parameters)
        is_new = self.kind is not type(optimizer)
        history = searcher.minimize(gradients, optimizer, steps=1, restart=is_new)
        if history.loss:
            self._use(optimizer)
            self._searcher, self.own = searcher, None
            self.parameters.update(copy.deepcopy(searcher.parameters))
        trials = sum(not np.array_equal(theta, calls[0]) for theta in calls)
        return history.loss[0] if history.loss else history.reason, trials

    def restore(self, best):
        """An average goes on from the best weights too."""
        self.parameters.update(copy.deepcopy(best))
        if self.own is not None:
            if any((self.average[name] != best[name]).any() for name in best):
                self.own = copy.deepcopy(best)
            self.average = copy.deepcopy(best)

    def rates_to_come(self, optimizer, fractions):
        rate = optimizer.learning_rate
        return [rate(self.clocks.get(rate, 0) + f) if callable(rate) else rate for f in fractions]

    def _forward(self, theta, X, keeps=None):
        inputs, slopes = [X], [1]
        for i in range(self.depth - 1):
            A = np.tanh(inputs[i] @ theta[f"weights.{i}"].T + theta[f"biases.{i}"])
            keep = keeps[i] if keeps else 1
            inputs.append(A * keep)
            slopes.append((1 - A**2) * keep)
        Z = inputs[-1] @ theta[f"weights.{self.depth - 1}"].T + theta[f"biases.{self.depth - 1}"]
        return inputs, OUTPUTS[self.output](Z), Z, slopes

    def _keeps(self, rows, rates, key):
        keeps, first = [], 0
        for i, rate in enumerate(rates):
            units = first + np.arange(len(self.parameters[f"biases.{i}"]), dtype=float)
            places, first = np.arange(rows, dtype=float)[:, None], first + len(units)
            keeps += dropout.drop(np, np.ones(1), places, np.zeros(1), units, np.array([key]), rate)
        return keeps

    def _learning(self):
        return [name for name in self.parameters if name not in self.frozen]

    def _use(self, optimizer):
        """The state starts afresh when the kind of optimizer changes."""
        kind = fastbp.Adam if type(optimizer) is fastbp.AdamW else type(optimizer)
        kind = (kind, bool(optimizer.momentum)) if kind is fastbp.SGD else kind
        if kind != self.kind:
            self.kind, self.own = kind, None
            self.state = {name: [0, 0, 0] for name in self.parameters}
            self.soap = PlainSoap()

    def _unaveraged(self):
        if self.own is None:
            self.averaged_steps = 0
            return copy.deepcopy(self.parameters)
        if any((self.parameters[name] != self.average[name]).any() for name in self._learning()):
            raise ValueError("the average has been edited")
        return self.own | {name: self.parameters[name].copy() for name in self.frozen}

    def _update(self, theta, gradient, optimizer, fraction):
        (rate,), names = self.rates_to_come(optimizer, [fraction]), self._learning()
        norm = np.sqrt(sum((gradient[name] ** 2).sum() for name in names))
        share = min(1, optimizer.clip_norm / (norm + 1e-6)) if optimizer.clip_norm else 1
        if isinstance(optimizer, fastbp.SOAP):
            self.soap.step(theta, {name: share * gradient[name] for name in names}, optimizer, rate)
            return
        for name in names:
            g, state = share * gradient[name], self.state[name]
            if isinstance(optimizer, fastbp.SGD):
                state[0] = optimizer.momentum * state[0] + g
                theta[name] -= rate * (
                    g + optimizer.momentum * state[0] if optimizer.nesterov else state[0]
                )
                continue
            if name.startswith("weights"):
                theta[name] *= 1 - rate * getattr(optimizer, "weight_decay", 0)
            beta1, beta2 = optimizer.beta1, optimizer.beta2
            mean, square = beta1 * state[0] + (1 - beta1) * g, beta2 * state[1] + (1 - beta2) * g**2
            state[:] = mean, square, state[2] + 1
            root = np.sqrt(square / (1 - beta2 ** state[2]))
            theta[name] -= rate * mean / (1 - beta1 ** state[2]) / (root + optimizer.epsilon)

    def _tick(self, optimizer):
        if callable(rate := optimizer.learning_rate):
            self.clocks[rate] = self.clocks.get(rate, 0) + 1


KINDS = "weights", "biases"
OUTPUTS = {"identity": lambda Z: Z, "sigmoid": expit, "softmax": lambda Z: softmax(Z, axis=1)}


def _loss_and_delta(loss, output, Z, A, y, mask):
    """Each row's L, and its ∂L/∂Z. A `RowLoss` here is the squared error of the first output."""
    if isinstance(loss, fastbp.RowLoss):
        error, first = A[:, :1] - y.reshape(len(y), -1)[:, :1], np.eye(Z.shape[1])[0]
        slope = {"identity": first, "sigmoid": A * (1 - A), "softmax": A[:, :1] * (first - A)}
        return error[:, 0] ** 2, 2 * error * slope[output]
    Y = np.eye(Z.shape[1])[y.astype(int)] if loss == "cross_entropy" else y.reshape(Z.shape)
    terms, D = {
        "squared_error": lambda: ((A - Y) ** 2 / 2, A - Y),
        "huber": lambda: (
            np.where(abs(A - Y) < 1, (A - Y) ** 2 / 2, abs(A - Y) - 0.5),
            np.clip(A - Y, -1, 1),
        ),
        "logistic": lambda: (np.logaddexp(0, Z) - Y * Z, A - Y),
        "cross_entropy": lambda: (-Y * log_softmax(Z, axis=1), A - Y),
    }[loss]()
    known = 1 if mask is None else mask.reshape(Z.shape)
    return (terms * known).sum(axis=1), D * known


def accuracy(data, A):
    labels = A.argmax(axis=1) if A.shape[1] > 1 else A[:, 0] > 0.5
    return np.average(labels == data.y, weights=data.weights)


def r2(data, A):
    weights = data.weights[:, None] * (np.ones(A.shape) if data.mask is None else data.mask)
    mean = np.average(data.y, axis=0, weights=weights)
    errors, spreads = ((weights * (data.y - guess) ** 2).sum(axis=0) for guess in (A, mean))
    return np.mean(1 - errors / spreads)


@dataclasses.dataclass
class Run:
    """One network's part in a call. `rows` and `held_out` are functions that give `Data`."""

    reference: Reference
    optimizer: object
    rows: object = None
    held_out: object = None
    objective: object = None
    """For `minimize`: the cost and the gradient at any parameters."""
    l2: float = 0
    dropout: tuple = ()
    history: fastbp.History = dataclasses.field(default_factory=fastbp.History)
    evaluations: int = 1
    best: dict | None = None

    def train(self, loss=None, batch_size=None, shuffle=False, average=0, has_chunks=False):
        """Returns whether it has taken an epoch."""
        reference, optimizer, data = self.reference, self.optimizer, self.rows and self.rows()
        if isinstance(optimizer, fastbp.Optimizer) and self.objective:
            result, gradient = self.objective(reference.parameters)
            reference.step(gradient, optimizer)
        elif isinstance(optimizer, fastbp.Optimizer):
            settings = loss, self.l2, batch_size, shuffle, self.dropout, average, has_chunks
            result = reference.epoch(data, optimizer, *settings)
        elif self.evaluations >= (optimizer.max_evaluations or np.inf):
            result = "evaluations"
        else:
            result, trials = reference.iteration(
                self.objective
                or (lambda theta: reference.cost(theta, data, data.weights.sum(), loss, self.l2)),
                optimizer,
            )
            self.evaluations += trials
        if isinstance(result, str):
            self.history.reason = result
            return False
        self.history.loss.append(result)
        if self.held_out:
            self.history.validation_loss.append(reference.mean_cost(self.held_out(), loss)[0])
        return True

    def score(self, metric):
        data = (self.held_out or self.rows)()
        A = self.reference.predict(data.X)
        if callable(metric):
            score = metric(data.y, A[:, 0] if A.shape[1] == 1 else A)
        else:
            score = {"accuracy": accuracy, "r2": r2}[metric](data, A)
        self.history.metric.append(score)

    def judge(self, patience):
        history = self.history
        epoch, best = len(history.loss) - 1, history.best_epoch
        if best is None or self._gain(epoch, best) > 0:
            history.best_epoch = epoch
        elif epoch - best >= patience:
            history.reason, history.stopped_early = "patience", True

    def _gain(self, epoch, best):
        metric, losses = self.history.metric, self.history.validation_loss or self.history.loss
        gain = metric[epoch] - metric[best] if metric else 0
        gain = gain or losses[best] - losses[epoch]
        if abs(gain) < 1e-9:
            raise TooCloseToCall
        return gain


def train(runs, epochs, metric=None, patience=None, callback=None, restart=False, **settings):
    """Each epoch: train, validate and score, call back, and keep the best."""
    for run in runs:
        if restart:
            run.reference.restart()
    for epoch in range(epochs):
        trained = [run for run in runs if run.history.reason is None and run.train(**settings)]
        for run in trained:
            if metric:
                run.score(metric)
            if patience:
                run.judge(patience)
        stops = trained and callback and callback([run.history for run in runs])
        for run in trained:
            if run.history.best_epoch == epoch:
                run.best = copy.deepcopy(run.reference.parameters)
        for run in runs:
            if stops and run.history.reason is None:
                run.history.reason, run.history.stopped_early = "callback", True
    for run in runs:
        run.history.reason = run.history.reason or "epochs"
        if run.best:
            run.reference.restore(run.best)
    return [run.history for run in runs]
