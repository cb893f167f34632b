"""A simulation's surrogate, with outputs in different units, and a design optimised through it."""

import numpy as np
from scipy import optimize
from scipy.stats import qmc

import fastbp

LOW, HIGH = [0.05, 0.01], [0.15, 0.08]  # A pipe's bore and its insulation's thickness, in metres.
BUDGET = 0.015  # Cubic metres of insulation for each metre of pipe.


def simulate(designs):
    """For a metre of hot-water pipe: the watts lost to pumping and cooling, and the insulation."""
    bore, thickness = np.transpose(designs)
    pumping = 8 * 0.02 * 1000 * 0.012**3 / (np.pi**2 * bore**5)
    cooling = 2 * np.pi * 0.04 * 70 / np.log(1 + 2 * thickness / bore)
    return np.column_stack([pumping + cooling, np.pi * thickness * (bore + thickness)])


X, unseen = np.split(qmc.scale(qmc.Halton(2, rng=0).random(1000), LOW, HIGH), [500])
y = simulate(X)
layers = [fastbp.Scaled(X), 12, 12, fastbp.Scaled(y)]  # Both outputs count alike.
net = fastbp.Network(layers, "tanh", seed=0, dtype="float64")
net.fit(X, y, optimizer=fastbp.BFGS(), epochs=1000)
errors = np.std(net.predict(unseen) - simulate(unseen), axis=0) / y.std(axis=0)
print(f"errors, as shares of each output's spread: {errors[0]:.1e} and {errors[1]:.1e}")

within_budget = {
    "type": "ineq",
    "fun": lambda design: 1 - net.predict([design])[0, 1] / BUDGET,
    "jac": lambda design: -net.jacobian([design])[0, 1] / BUDGET,
}
best = optimize.minimize(
    lambda design: net.predict([design])[0, 0],
    x0=X.mean(axis=0),
    jac=lambda design: net.jacobian([design])[0, 0],
    bounds=optimize.Bounds(LOW, HIGH),
    constraints=within_budget,
    method="SLSQP",
)
watts, volume = simulate([best.x])[0]
print(f"the best design has a bore of {best.x[0]:.4f} m, and {best.x[1]:.4f} m of insulation")
print(f"it loses {best.fun:.3f} W by the surrogate, and {watts:.3f} W by the simulation")
print(f"it takes {volume / BUDGET:.2%} of the budget")
