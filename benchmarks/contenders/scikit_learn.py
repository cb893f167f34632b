"""scikit-learn's MLPs, which have no public gradient."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

from ..workloads import LEARNING_RATE, Workload
from . import Forms


def forms(workload: Workload, task: str, device: str) -> Forms:
    X, y, weights, biases = workload.problem()
    n_out = workload.layers[-1]
    regression, labels = workload.loss == "squared_error", workload.loss == "cross_entropy"
    # It sizes the output by the classes that it sees, and takes two of them as one output.
    resized = labels and (n_out == 2 or len(np.unique(y)) < n_out)
    if task == "gradients" or resized or workload.dropout or workload.activation == "gelu":
        return {}
    warnings.simplefilter("ignore", ConvergenceWarning)
    model = (MLPRegressor if regression else MLPClassifier)(
        hidden_layer_sizes=workload.layers[1:-1],
        activation={"sigmoid": "logistic"}.get(workload.activation, workload.activation),
        alpha=0,
        batch_size=min(workload.batch, workload.rows),
        learning_rate_init=LEARNING_RATE,
        max_iter=1,
        warm_start=True,
    )
    y = y.ravel() if n_out == 1 else y
    model.fit(X, y)
    model.coefs_, model.intercepts_ = [W.T.copy() for W in weights], biases

    if task == "epoch":
        return {"scikit-learn": lambda: model.fit(X, y).loss_ * (n_out if regression else 1)}
    predict = model.predict if regression else model.predict_proba
    return {"scikit-learn": lambda: predict(X).reshape(len(X), -1)[:, -n_out:]}
