"""A fluid's unknown viscosity, from noisy velocities and the steady Navier–Stokes equations.

The network gives a stream function ψ and the pressure, so u = ψ_y and v = −ψ_x conserve mass.
"""

import numpy as np

import fastbp

NU, LOW, HIGH = 1 / 40, [-0.5, -0.5], [0.5, 0.5]
random = np.random.default_rng(0)


def kovasznay_flow(X):
    """An exact solution, which stands in for measurements."""
    rate = 1 / (2 * NU) - np.sqrt(1 / (4 * NU**2) + 4 * np.pi**2)
    decay, angle = np.exp(rate * X[:, 0]), 2 * np.pi * X[:, 1]
    return np.column_stack([1 - decay * np.cos(angle), rate / (2 * np.pi) * decay * np.sin(angle)])


@fastbp.RowLoss
def misfit(xp, row):
    return (row.da[0, 1] - row.y[0]) ** 2 + (-row.da[0, 0] - row.y[1]) ** 2


@fastbp.RowLoss
def momentum(xp, row):
    u, v, total = row.da[0, 1], -row.da[0, 0], 0
    for axis, across, sign in [(0, 1, 1), (1, 0, -1)]:  # This velocity is sign × ∂ψ/∂x_across.
        carried = u * row.d2a[0, across, 0] + v * row.d2a[0, across, 1]
        diffused = row.constants["nu"] * (row.d3a[0, across, 0, 0] + row.d3a[0, across, 1, 1])
        total += (sign * (carried - diffused) + row.da[1, axis]) ** 2
    return total


probes, points = random.uniform(LOW, HIGH, (2000, 2)), random.uniform(LOW, HIGH, (400, 2))
measured = kovasznay_flow(probes) + random.normal(0, 0.01, probes.shape)
layers = [fastbp.Scaled(probes), 12, 12, 2]
net = fastbp.Network(layers, "tanh", constants={"nu": 0.1}, seed=0, dtype="float64")


def objective():
    return net.gradients(probes, measured, loss=misfit) + net.gradients(points, loss=momentum)


for _ in range(4):
    net.minimize(objective, fastbp.BFGS(), steps=300)
    nu = float(net.parameters["constants.nu"])
    print(f"ν = {nu:.5f}, which is off by {nu / NU - 1:+.2%}")

    # The next points are likelier where the equations hold least well.
    candidates = random.uniform(LOW, HIGH, (10_000, 2))
    residuals = np.sqrt(net.evaluate(candidates, loss=momentum))
    odds = residuals + residuals.mean()
    points = random.choice(candidates, len(points), replace=False, p=odds / odds.sum())
