"""A beam that is clamped at both ends: w'''' = q, with boundary conditions that hold exactly."""

import numpy as np

import fastbp


@fastbp.Formula
def clamped(xp, row):
    """Whatever the network gives, w and its slope are zero at x = 0 and at x = 1."""
    return [(row.x[0] * (1 - row.x[0])) ** 2 * row.a[0]]


@fastbp.RowLoss
def bending(xp, row):
    return (row.d4a[0, 0, 0, 0, 0] - row.y[0]) ** 2


x = np.linspace(0, 1, 100)[:, None]
load = np.pi**4 * np.sin(np.pi * x)
net = fastbp.Network([1, 12, 12, 1, clamped], "tanh", bending, seed=0, dtype="float64")
net.fit(x, load, optimizer=fastbp.BFGS(), epochs=500)

x = np.linspace(0, 1, 1001)[:, None]
exact = np.sin(np.pi * x) - np.pi * x * (1 - x)
print(f"relative L2 error: {np.linalg.norm(net.predict(x) - exact) / np.linalg.norm(exact):.1e}")
print("w at the ends:", net.predict([[0], [1]]).ravel())
print("its slope there:", net.jacobian([[0], [1]]).ravel())
