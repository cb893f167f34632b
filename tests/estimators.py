"""Rows and targets for the MLP estimators."""

import numpy as np

RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.standard_normal((230, 6)), RANDOM.uniform(0.1, 3, 230)
TARGETS = {
    "binary": ("MLPClassifier", np.where(X[:, 0] > X[:, 1], "yes", "no"), {}),
    "multiclass": ("MLPClassifier", 10 * X[:, :4].argmax(1), {}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {}),
    "regression": ("MLPRegressor", np.sin(X[:, 0]), {}),
    "multioutput": ("MLPRegressor", np.sin(X[:, :3]), {}),
    "counts": ("MLPRegressor", RANDOM.poisson(np.exp(X[:, :2])), {"loss": "poisson"}),
}
LABELS = TARGETS["multiclass"][1]
