"""A surrogate of Robertson's stiff reactions, which takes long steps in a compiled loop."""

import numba
import numpy as np
from scipy.integrate import solve_ivp

import fastbp

STEP, STEPS = 1.0, 300  # In seconds. An explicit solver would need steps of under a millisecond.


def rates(t, amounts):
    a, b, c = amounts
    made, lost = 0.04 * a - 1e4 * b * c, 3e7 * b**2
    return [-made, made - lost, lost]


def react(amounts, seconds):
    return solve_ivp(rates, (0, seconds), amounts, "LSODA", rtol=1e-9, atol=1e-14).y[:, -1]


# The reactions are quickest at the start, so more of the states are drawn there.
random = np.random.default_rng(0)
c, b = 0.6 * random.random(400) ** 2, 4e-5 * random.random(400)
X = np.column_stack([1 - b - c, b, c])
changes = np.array([react(amounts, STEP) for amounts in X]) - X

layers = [fastbp.Scaled(X), 12, 12, fastbp.Scaled(changes)]
net = fastbp.Network(layers, "tanh", seed=0, dtype="float64")
net.fit(X, changes, optimizer=fastbp.BFGS(), epochs=2000)


@numba.njit
def simulate(surrogate, start, steps):
    amounts, change = start.copy(), np.empty(3)
    for _ in range(steps):
        surrogate(amounts, change)
        amounts += change
    return amounts


start = np.array([1.0, 0, 0])
found, wanted = simulate(net.to_function(), start, STEPS), react(start, STEP * STEPS)
print(f"after {STEP * STEPS:g} s the surrogate has {found}, and the solver {wanted}")
print(f"the largest relative error is {np.max(abs(found / wanted - 1)):.1e}")
