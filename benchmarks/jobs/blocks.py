"""The gradient of the tabular workload with two residual blocks after its first layer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastbp
from fastbp_kernels.aliases import Array

from ..contenders import Forms
from . import PeerJob

ROWS, CLASSES = 131_072, 7


def problem() -> tuple[fastbp.Network, Array, Array]:
    layers: list[Any] = [54, 64, fastbp.Residual(128), fastbp.Residual(128), 64, CLASSES]
    random = np.random.default_rng(0)
    X, y = random.standard_normal((ROWS, 54), np.float32), random.integers(CLASSES, size=ROWS)
    return fastbp.Network(layers, "relu", "cross_entropy", seed=0), X, y


def logits(parameters: list[Any], X: Any, linear: Callable[..., Any], norm: Any, relu: Any) -> Any:
    """`parameters` are as `Network.parameters` has them: each W, each b, and then the norms'."""
    dense = zip(parameters[:7], parameters[7:14], strict=True)
    A = relu(linear(X, *next(dense)))
    for gain, bias in (parameters[14:16], parameters[16:]):
        A = A + linear(relu(linear(norm(A, gain, bias), *next(dense))), *next(dense))
    return linear(relu(linear(A, *next(dense))), *next(dense))


def ours() -> Forms:
    network, X, y = problem()
    return {"fastbp": lambda: list(network.gradients(X, y).parameters.values())}


def pytorch() -> Forms:
    import torch
    from torch.nn import functional

    network, *rows = problem()
    parameters = [torch.tensor(p, requires_grad=True) for p in network.parameters.values()]

    def norm(A: Any, gain: Any, bias: Any) -> Any:
        return functional.layer_norm(A, A.shape[1:], gain, bias)

    def cost(X: Any, y: Any) -> Any:
        Z = logits(parameters, X, functional.linear, norm, torch.relu)
        return functional.cross_entropy(Z, y, reduction="sum") / ROWS

    def gradients(cost: Callable[..., Any]) -> list[Any]:
        for parameter in parameters:
            parameter.grad = None
        for X, y in zip(*(torch.from_numpy(array).split(2048) for array in rows), strict=True):
            cost(X, y).backward()
        return [parameter.grad for parameter in parameters]

    ways = {"PyTorch": cost, "torch.compile": torch.compile(cost)}
    return {f"{way}, chunks of 2048": functools.partial(gradients, f) for way, f in ways.items()}


def jax_forms() -> Forms:
    import jax
    import jax.numpy as jnp

    from ..contenders.jax_jit import SUMMED_LOSSES, fold, sharded, sharded_chunks

    def norm(A: Any, gain: Any, bias: Any) -> Any:
        return jax.nn.standardize(A, epsilon=1e-5) * gain + bias

    def cost(parameters: Any, X: Any, y: Any) -> Any:
        Z = logits(parameters, X, lambda A, W, b: A @ W.T + b, norm, jax.nn.relu)
        return SUMMED_LOSSES["cross_entropy"](Z, y)

    def gradients(chunk: int, parameters: Any, X: Any, y: Any) -> Any:
        def add(sums: Any, X: Any, y: Any) -> Any:
            return jax.tree.map(jnp.add, sums, jax.grad(cost)(parameters, X, y))

        sums = fold(add, jax.tree.map(jnp.zeros_like, parameters), chunk, X, y)
        return [total / len(X) for total in sums]

    network, X, y = problem()
    arrays = jax.device_put([list(network.parameters.values()), X, y])
    jitted = jax.jit(functools.partial(gradients, 2048))
    calls: Forms = {"JAX, chunks of 2048": lambda: jax.block_until_ready(jitted(*arrays))}
    for chunk in sharded_chunks(ROWS, "cpu"):
        on_core = functools.partial(gradients, chunk)
        calls[f"JAX, sharded, chunks of {chunk}"] = sharded(on_core, True, *arrays)
    return calls


def forms(library: str) -> Forms:
    return {"fastbp": ours, "pytorch": pytorch, "jax": jax_forms}[library]()


JOBS = [PeerJob("residual", "tabular with two `Residual(128)`", forms, ("pytorch", "jax"))]
