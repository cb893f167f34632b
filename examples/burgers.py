"""Burgers' equation u_t + u u_x = ν u_xx, as in Raissi, Perdikaris and Karniadakis (2019).

An argument gives the number of steps.
"""

import sys

import numpy as np
from scipy.stats import qmc

import fastbp

NU = 0.01 / np.pi
burgers = fastbp.RowLoss(  # A row is (x, t).
    lambda xp, row: (row.da[0, 1] + row.a[0] * row.da[0, 0] - NU * row.d2a[0, 0, 0]) ** 2
)


def points():
    """10,000 inner points, and 100 where u is known: −sin πx at t = 0, and 0 at x = ±1."""
    inside = qmc.scale(qmc.LatinHypercube(2, rng=0).random(10_000), [-1, 0], [1, 1])
    start = np.column_stack([np.linspace(-1, 1, 50), np.zeros(50)])
    walls = np.column_stack([np.repeat([-1, 1], 25), np.tile(np.linspace(0.04, 1, 25), 2)])
    edge = np.vstack([start, walls])
    return inside, edge, -np.sin(np.pi * edge[:, 0])


def exact(x, t):
    """The Cole–Hopf solution, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    origin = np.pi * (x[..., None] - np.sqrt(4 * NU * t)[..., None] * nodes)
    density = weights * np.exp(-np.cos(origin) / (2 * np.pi * NU))
    return -(np.sin(origin) * density).sum(-1) / density.sum(-1)


if __name__ == "__main__":
    from matplotlib import pyplot

    inside, edge, u_edge = points()
    net = fastbp.Network([fastbp.Scaled(inside), *[20] * 4, 1], "tanh", seed=0, dtype="float64")
    net.minimize(
        lambda: net.gradients(inside, loss=burgers) + 2 * net.gradients(edge, u_edge),
        fastbp.BFGS(),
        steps=int(sys.argv[1]) if sys.argv[1:] else 6000,
    )
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100), indexing="ij")
    u, wanted = net.predict(np.column_stack([x.ravel(), t.ravel()])).reshape(x.shape), exact(x, t)
    print(f"relative L2 error: {np.linalg.norm(u - wanted) / np.linalg.norm(wanted):.1e}")

    figure, (field, cuts) = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
    figure.colorbar(field.pcolormesh(t, x, u, cmap="RdBu_r"), label="u")
    field.set(xlabel="t", ylabel="x")
    cuts.plot(x[:, 0], wanted[:, [0, 30, 90]], "0.8", linewidth=5)
    cuts.plot(x[:, 0], u[:, [0, 30, 90]], label=["t = 0", "t = 0.3", "t = 0.9"])
    cuts.set(xlabel="x", ylabel="u", title="over the exact solution, in grey")
    cuts.legend()
    figure.savefig("burgers.png", dpi=90)
