"""Burgers' equation u_t + u u_x = ν u_xx, as in Raissi, Perdikaris and Karniadakis (2019).

The solution is odd in x, so only x ≥ 0 is solved.
"""

import numpy as np

import fastbp

NU = 0.01 / np.pi
burgers = fastbp.RowLoss(  # A row is (x, t).
    lambda xp, row: (row.da[0, 1] + row.a[0] * row.da[0, 0] - NU * row.d2a[0, 0, 0]) ** 2
)


@fastbp.Formula
def conditions(xp, row):
    """u is exactly −sin πx at t = 0, and 0 at x = 0 and x = 1."""
    x, t = row.x
    return [t * x * (1 - x) * row.a[0] - xp.sin(np.pi * x)]


def exact(x, t):
    """The Cole–Hopf solution, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    origin = np.pi * (x[..., None] - np.sqrt(4 * NU * t)[..., None] * nodes)
    density = weights * np.exp(-np.cos(origin) / (2 * np.pi * NU))
    return -(np.sin(origin) * density).sum(-1) / density.sum(-1)


if __name__ == "__main__":
    from matplotlib import pyplot

    random = np.random.default_rng(0)
    net = fastbp.Network([2, 20, 20, 20, 1, conditions], "tanh", burgers, seed=0, dtype="float64")
    for _ in range(16):
        candidates = random.random((50_000, 2))  # Points are likelier where the residual is large.
        odds = (residuals := np.sqrt(net.evaluate(candidates))) + residuals.mean()
        points = random.choice(candidates, 4000, replace=False, p=odds / odds.sum())
        net.fit(points, optimizer=fastbp.BFGS(), epochs=400)
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100), indexing="ij")
    u = np.sign(x) * net.predict(np.column_stack([abs(x).ravel(), t.ravel()])).reshape(x.shape)
    wanted = exact(x, t)
    print(f"relative L2 error: {np.linalg.norm(u - wanted) / np.linalg.norm(wanted):.1e}")

    figure, (field, cuts) = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
    figure.colorbar(field.pcolormesh(t, x, u, cmap="RdBu_r"), label="u")
    field.set(xlabel="t", ylabel="x")
    cuts.plot(x[:, 0], wanted[:, [0, 30, 90]], "0.8", linewidth=5)
    cuts.plot(x[:, 0], u[:, [0, 30, 90]], label=["t = 0", "t = 0.3", "t = 0.9"])
    cuts.set(xlabel="x", ylabel="u", title="over the exact solution, in grey")
    cuts.legend()
    figure.savefig("burgers.png", dpi=90)
