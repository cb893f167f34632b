"""The gradients of residuals with third and fourth derivatives, through a tanh network."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import fastbp

from ..contenders import Forms
from . import PeerJob
from .derivatives import drawn, jax_gradients, our_gradients, output

ROWS = 16_384


class Equation(NamedTuple):
    """A row of X is (x, t), or only x."""

    layers: tuple[int, ...]
    order: int
    residual: Callable[[Any, Any, Any], Any]
    """From a list of u and its derivatives by x up to `order`, from any u_t, and from y."""


EQUATIONS = {
    "kdv": Equation((2, 32, 32, 32, 32, 1), 3, lambda u, u_t, y: u_t + 6 * u[0] * u[1] + u[3]),
    "beam": Equation((1, 32, 32, 32, 1), 4, lambda u, u_t, y: u[4] - y),
}


def ours(equation: Equation) -> Forms:
    def squared_residual(xp: Any, row: Any) -> Any:
        tables = [row.a, row.da, row.d2a, row.d3a, row.d4a][: equation.order + 1]
        u = [table[(0,) * (1 + order)] for order, table in enumerate(tables)]
        return equation.residual(u, row.da[0, -1], row.y[0]) ** 2

    return our_gradients(fastbp.RowLoss(squared_residual), *drawn(equation.layers, ROWS, 1))


def by_hand(xp: Any, order: int, parameters: list[Any], X: Any) -> tuple[list[Any], Any]:
    """Faà di Bruno's formula, with tanh's derivatives as polynomials in its value."""
    depth = len(parameters) // 2
    Z, Z_t = X @ parameters[0].T + parameters[depth], parameters[0][:, -1]
    Z1 = parameters[0][:, 0]
    Z2 = Z3 = Z4 = xp.zeros(())
    for W, b in zip(parameters[1:depth], parameters[depth + 1 :], strict=True):
        A = xp.tanh(Z)
        f1 = 1 - A * A
        f2, f3, f4 = -2 * A * f1, (6 * A * A - 2) * f1, (16 - 24 * A * A) * A * f1
        streams = (
            f1 * Z_t,
            f1 * Z1,
            f1 * Z2 + f2 * Z1**2,
            f1 * Z3 + 3 * f2 * Z1 * Z2 + f3 * Z1**3,
            f1 * Z4 + f2 * (4 * Z1 * Z3 + 3 * Z2**2) + 6 * f3 * Z1**2 * Z2 + f4 * Z1**4,
        )
        # The compiler drops any stream that the residual does not need.
        Z, (Z_t, Z1, Z2, Z3, Z4) = A @ W.T + b, (stream @ W.T for stream in streams)
    return [each[:, 0] for each in (Z, Z1, Z2, Z3, Z4)[: order + 1]], Z_t[:, 0]


def jax_forms(equation: Equation) -> Forms:
    import jax
    import jax.numpy as jnp
    from jax.experimental.jet import jet

    def direction(X: Any, column: int) -> Any:
        return jnp.zeros_like(X).at[:, column].set(1)

    def forward_mode(u: Callable[[Any], Any], column: int) -> Callable[[Any], Any]:
        return lambda X: jax.jvp(u, (X,), (direction(X, column),))[1]

    def reverse_mode(u: Callable[[Any], Any], column: int) -> Callable[[Any], Any]:
        return lambda X: jax.grad(lambda X: u(X).sum())(X)[:, column]

    def nested(mode: Callable[..., Any], parameters: list[Any], X: Any) -> tuple[list[Any], Any]:
        functions = [functools.partial(output, jnp, parameters)]
        for _ in range(equation.order):
            functions.append(mode(functions[-1], 0))
        return [function(X) for function in functions], mode(functions[0], -1)(X)

    def taylor_mode(parameters: list[Any], X: Any) -> tuple[list[Any], Any]:
        u = functools.partial(output, jnp, parameters)
        series = [direction(X, 0), *[jnp.zeros_like(X)] * (equation.order - 1)]
        value, derivatives = jet(u, (X,), (series,))
        return [value, *derivatives], forward_mode(u, -1)(X)

    def cost(derivatives: Callable[..., Any], parameters: list[Any], X: Any, y: Any) -> Any:
        u, u_t = derivatives(parameters, X)
        return (equation.residual(u, u_t, y[:, 0]) ** 2).sum()

    ways: dict[str, Callable[..., Any]] = {
        "nested jvp": functools.partial(nested, forward_mode),
        "nested grad": functools.partial(nested, reverse_mode),
        "Taylor mode": taylor_mode,
        "forward by hand": functools.partial(by_hand, jnp, equation.order),
    }
    costs = {way: functools.partial(cost, derivatives) for way, derivatives in ways.items()}
    return jax_gradients(costs, *drawn(equation.layers, ROWS, 1))


def forms(name: str, library: str) -> Forms:
    return {"fastbp": ours, "jax": jax_forms}[library](EQUATIONS[name])


JOBS = [
    PeerJob(
        name,
        f"{name}, {'-'.join(map(str, equation.layers))}, {ROWS:,} rows",
        functools.partial(forms, name),
        ("jax",),
    )
    for name, equation in EQUATIONS.items()
]
