"""Copies of built-in formulas, as a user would write them."""

import fastbp

TANH = fastbp.Activation(lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a**2, "my tanh")
SQUARED = fastbp.Loss(lambda xp, a, y: (a - y) ** 2 / 2, lambda xp, a, y: a - y, "my squared")
