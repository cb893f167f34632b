"""The gradients of losses on a tanh network's derivatives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import fastbp
from fastbp_kernels.aliases import AnyArray, Array

from ..contenders import Forms
from . import PeerJob


class DerivativeLoss(NamedTuple):
    layers: tuple[int, ...]
    rows: int
    residual: Callable[[Any, Any, Any, Any], Any]
    """One row's L, from a, its first derivatives, the sum of its `curved` second ones, and y."""
    curved: tuple[int, ...] = ()
    """The inputs by which the loss needs a second derivative."""
    targets: int = 1

    def data(self) -> tuple[fastbp.Network, Array, Array]:
        return drawn(self.layers, self.rows, self.targets)

    def of_row(self, xp: Any, row: Any) -> Any:
        """The function of a `RowLoss`."""
        is_whole = len(self.curved) == len(row.x)
        bend = row.laplacian[0] if is_whole else sum(row.d2a[0, i, i] for i in self.curved)
        return self.residual(row.a[0], row.da[0], bend, row.y)


def drawn(
    layers: tuple[int, ...], rows: int, targets: int
) -> tuple[fastbp.Network, AnyArray, AnyArray]:
    random = np.random.default_rng(0)
    X, y = (random.uniform(-1, 1, (rows, n)) for n in (layers[0], targets))
    return fastbp.Network(layers, "tanh", seed=0), np.float32(X), np.float32(y)


PROBLEMS = {
    "poisson": DerivativeLoss(
        (2, 64, 64, 64, 1), 16_384, lambda a, da, bend, y: (bend - y[0]) ** 2, (0, 1)
    ),
    "burgers": DerivativeLoss(
        (2, *[20] * 8, 1),
        10_240,
        lambda a, da, bend, y: (da[1] + a * da[0] - 0.01 / np.pi * bend) ** 2,
        curved=(0,),
    ),
    "eikonal": DerivativeLoss(
        (3, 128, 128, 128, 1), 16_384, lambda a, da, bend, y: (sum(d * d for d in da) - 1) ** 2
    ),
    "slopes": DerivativeLoss(
        (20, 64, 64, 64, 1),
        16_384,
        lambda a, da, bend, y: sum((d - t) ** 2 for d, t in zip(da, y, strict=True)),
        targets=20,
    ),
}


def ours(problem: DerivativeLoss) -> Forms:
    return our_gradients(fastbp.RowLoss(problem.of_row), *problem.data())


def our_gradients(loss: fastbp.RowLoss, network: fastbp.Network, X: Array, y: Array) -> Forms:
    def gradients() -> list[Array]:
        g = network.gradients(X, y, loss=loss)
        return g.weights + g.biases

    return {"fastbp": gradients}


def output(xp: Any, parameters: list[Any], A: Any) -> Any:
    """`xp` is PyTorch or JAX's NumPy, here and below."""
    depth = len(parameters) // 2
    for i in range(depth):
        A = (xp.tanh(A) if i else A) @ parameters[i].T + parameters[depth + i]
    return A[..., 0]


def forward_by_hand(xp: Any, problem: DerivativeLoss, parameters: list[Any], X: Any, y: Any) -> Any:
    """The sum of L, with a stream for each first derivative and one for all the second."""
    depth = len(parameters) // 2
    Z, dZs, bend = X @ parameters[0].T + parameters[depth], list(parameters[0].T), 0
    for W, b in zip(parameters[1:depth], parameters[depth + 1 :], strict=True):
        A = xp.tanh(Z)
        derivative = 1 - A * A
        if problem.curved:
            bend = (derivative * (bend - 2 * A * sum(dZs[i] ** 2 for i in problem.curved))) @ W.T
        Z, dZs = A @ W.T + b, [(derivative * dZ) @ W.T for dZ in dZs]
    bends = xp.squeeze(bend) if problem.curved else 0
    return problem.residual(Z[:, 0], [dZ[:, 0] for dZ in dZs], bends, y.T).sum()


def reverse_by_hand(xp: Any, problem: DerivativeLoss, parameters: list[Any], X: Any, y: Any) -> Any:
    """The same for a loss with no second derivative, with one pass back for all the first."""
    depth, As = len(parameters) // 2, [X]
    for W, b in zip(parameters[: depth - 1], parameters[depth:], strict=False):
        As.append(xp.tanh(As[-1] @ W.T + b))
    gradients = parameters[depth - 1]
    for i in reversed(range(1, depth)):
        gradients = (gradients * (1 - As[i] * As[i])) @ parameters[i - 1]
    a = As[-1] @ parameters[depth - 1][0] + parameters[-1][0]
    return problem.residual(a, gradients.T, 0, y.T).sum()


def pytorch(problem: DerivativeLoss) -> Forms:
    import torch

    network, *rows = problem.data()
    parameters = [torch.tensor(p, requires_grad=True) for p in network.weights + network.biases]

    def autograd(xp: Any, problem: DerivativeLoss, parameters: list[Any], X: Any, y: Any) -> Any:
        def gradients(a: Any) -> Any:
            return torch.autograd.grad(a.sum(), X, create_graph=True)[0].T

        da = gradients(a := output(xp, parameters, X.requires_grad_()))
        return problem.residual(a, da, sum(gradients(da[i])[i] for i in problem.curved), y.T).sum()

    def gradients(cost: Callable[..., Any], chunk: int) -> list[Any]:
        for parameter in parameters:
            parameter.grad = None
        for X, y in zip(*(torch.from_numpy(array).split(chunk) for array in rows), strict=True):
            (cost(torch, problem, parameters, X.detach(), y) / problem.rows).backward()
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]

    by_hand = forward_by_hand if problem.curved else reverse_by_hand
    ways = {"autograd": autograd, "by hand": by_hand, "by hand, compiled": torch.compile(by_hand)}
    return {
        f"PyTorch, {way}, chunks of {chunk}": functools.partial(gradients, cost, chunk)
        for way, cost in ways.items()
        for chunk in (2048, problem.rows)
    }


def jax_forms(problem: DerivativeLoss) -> Forms:
    import jax
    import jax.numpy as jnp

    def autograd(xp: Any, problem: DerivativeLoss, parameters: list[Any], X: Any, y: Any) -> Any:
        def one_row(x: Any, y: Any) -> Any:
            both, axes = jax.value_and_grad(lambda x: output(xp, parameters, x)), jnp.eye(len(x))
            a, da = both(x)
            bend = sum(jax.jvp(both, (x,), (axes[i],))[1][1][i] for i in problem.curved)
            return problem.residual(a, da, bend, y)

        return jax.vmap(one_row)(X, y).sum()

    ways: dict[str, Callable[..., Any]] = {"autograd": autograd}
    ways |= {"forward by hand": forward_by_hand} if problem.layers[0] <= 3 else {}
    ways |= {} if problem.curved else {"reverse by hand": reverse_by_hand}
    costs = {way: functools.partial(cost, jnp, problem) for way, cost in ways.items()}
    return jax_gradients(costs, *problem.data())


def jax_gradients(
    costs: Mapping[str, Callable[..., Any]], network: fastbp.Network, *rows: Array
) -> Forms:
    """Each `cost(parameters, X, y)` sums L. Its mean's gradient is taken in chunks and shards."""
    import jax
    import jax.numpy as jnp

    from ..contenders.jax_jit import fold, sharded, sharded_chunks

    arrays = jax.device_put([network.weights + network.biases, *rows])

    def gradients(cost: Callable[..., Any], chunk: int, parameters: Any, X: Any, y: Any) -> Any:
        def add(sums: Any, X: Any, y: Any) -> Any:
            return jax.tree.map(jnp.add, sums, jax.grad(cost)(parameters, X, y))

        sums = fold(add, jax.tree.map(jnp.zeros_like, parameters), chunk, X, y)
        return [total / len(X) for total in sums]

    def whole(function: Callable[..., Any]) -> Callable[[], Any]:
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(*arrays))

    calls = {}
    for way, cost in costs.items():
        calls[f"JAX, {way}, chunks of 2048"] = whole(functools.partial(gradients, cost, 2048))
        for chunk in sharded_chunks(len(rows[0]), "cpu", (256, 1024)):
            on_core = functools.partial(gradients, cost, chunk)
            calls[f"JAX, {way}, sharded, chunks of {chunk}"] = sharded(on_core, True, *arrays)
    return calls


def forms(name: str, library: str) -> Forms:
    return {"fastbp": ours, "pytorch": pytorch, "jax": jax_forms}[library](PROBLEMS[name])


JOBS = [
    PeerJob(
        name,
        f"{name}, {'-'.join(map(str, problem.layers))}, {problem.rows:,} rows",
        functools.partial(forms, name),
        ("pytorch", "jax"),
    )
    for name, problem in PROBLEMS.items()
]
