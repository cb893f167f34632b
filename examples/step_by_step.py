"""Backpropagation through a 2-2-2 network, with each equation checked by hand."""

import numpy as np

import fastbp

W1, b1 = np.array([[0.5, -0.3], [0.2, 0.8]]), np.array([0.1, -0.1])
W2, b2 = np.array([[0.7, -0.4], [-0.6, 0.9]]), np.array([0.0, 0.2])
X, y = np.array([[1.0, 0.5]]), np.array([[1.0, 0.0]])

net = fastbp.Network.from_arrays(
    [W1, W2], [b1, b2], "sigmoid", "squared_error", output="sigmoid", dtype="float64"
)
t, g = net.trace(X, y), net.gradients(X, y)
(Z1, Z2), (A1, A2), (D1, D2) = t.Z, t.A, t.D

for equation, by_fastbp, by_hand in [
    ("Z1  = X W1' + b1", Z1, X @ W1.T + b1),
    ("A1  = sigmoid(Z1)", A1, 1 / (1 + np.exp(-Z1))),
    ("Z2  = A1 W2' + b2", Z2, A1 @ W2.T + b2),
    ("A2  = sigmoid(Z2)", A2, 1 / (1 + np.exp(-Z2))),
    ("D2  = (A2 - y) A2 (1 - A2)", D2, (A2 - y) * A2 * (1 - A2)),
    ("D1  = (D2 W2) A1 (1 - A1)", D1, (D2 @ W2) * A1 * (1 - A1)),
    ("dW2 = D2' A1", g.weights[1], D2.T @ A1),
    ("dW1 = D1' X", g.weights[0], D1.T @ X),
]:
    np.testing.assert_allclose(by_fastbp, by_hand)
    print(f"{equation:<27} {by_fastbp.round(4).tolist()}")

net.step(g, fastbp.SGD(1.0))
print(f"One step of descent takes J from {g.loss:.4f} to {net.gradients(X, y).loss:.4f}.")
