"""The same SOAP in JAX: an epoch is one jitted call, on one device or with each batch sharded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import fastbp
from fastbp.schedules import Cosine, WarmUp

from ..contenders.jax_jit import Tree
from .minibatch_problems import WARM_UP, Problem

SETTINGS = fastbp.SOAP()
ACTIVATIONS: dict[str, Any] = {
    "tanh": jnp.tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


def squared_error(activation: str, layers: Tree, X: Tree, y: Tree) -> Tree:
    """Each layer is Wᵀ, with b as one more row."""
    for layer in layers[:-1]:
        X = ACTIVATIONS[activation](X @ layer[:-1] + layer[-1])
    return 0.5 * jnp.sum((X @ layers[-1][:-1] + layers[-1][-1] - y) ** 2)


def helmholtz(activation: str, layers: Tree, X: Tree, q: Tree) -> Tree:
    """The two slopes and the Laplacian go forward by hand, as one stream each."""
    first, *others = layers
    z, slopes, laplacian = X @ first[:-1] + first[-1], [first[0], first[1]], 0.0
    for layer in others:
        a = jnp.tanh(z)
        rise, W = 1 - a * a, layer[:-1]
        laplacian = (rise * (laplacian - 2 * a * (slopes[0] ** 2 + slopes[1] ** 2))) @ W
        z, slopes = a @ W + layer[-1], [(rise * slope) @ W for slope in slopes]
    x, y = X[:, :1], X[:, 1:]
    across, along = 1 - x * x, 1 - y * y
    mixed = x * along * slopes[0] + y * across * slopes[1]
    residual = across * along * (laplacian + z) - 4 * mixed - 2 * (across + along) * z - q
    return 0.5 * jnp.sum(residual**2)


def refreshed(state: Tree) -> Tree:
    mean, square, grams, bases = state
    new = []
    for axis, (gram, old) in enumerate(zip(grams, bases, strict=True)):
        moved = gram @ old + 1e-6 * jnp.trace(gram) * old
        order = jnp.argsort(-jnp.sum(old * moved, axis=0))
        new.append(Q := jnp.linalg.qr(moved[:, order])[0])
        mean = mean @ old.T @ Q if axis else Q.T @ (old @ mean)
        square = jnp.take(square, order, axis)
    return mean, square, grams, tuple(new)


def updated(layer: Tree, state: Tree, G: Tree, rate: Tree, number: Tree) -> Tree:
    (mean, square, (L, R), (left, right)), beta1, beta2 = state, SETTINGS.beta1, SETTINGS.beta2
    rotated = left.T @ G @ right
    mean, square = beta1 * mean + (1 - beta1) * rotated, beta2 * square + (1 - beta2) * rotated**2
    root = jnp.sqrt(square / (1 - beta2**number)) + SETTINGS.epsilon
    layer -= rate / (1 - beta1**number) * (left @ (mean / root) @ right.T)
    return layer, (mean, square, (beta2 * L + G @ G.T, beta2 * R + G.T @ G), (left, right))


def trainer(problem: Problem, devices: int) -> Callable[[fastbp.Network, float, int], None]:
    """It trains the network's weights, as `Problem.fit` would."""
    loss = functools.partial(
        squared_error if problem.loss == "squared_error" else helmholtz, problem.activation
    )
    X, y = map(jnp.asarray, problem.train)

    def step(carry: Tree, given: Tree) -> Tree:
        (layers, states), (rows, rate, number, refreshes) = carry, given
        states = jax.lax.cond(refreshes, lambda: list(map(refreshed, states)), lambda: states)
        sums = jax.grad(loss)(layers, X[rows], y[rows])
        sums = jax.lax.psum(sums, "rows") if devices > 1 else sums
        each = zip(layers, states, sums, strict=True)
        pairs = [updated(layer, own, G / problem.batch, rate, number) for layer, own, G in each]
        return tuple(map(list, zip(*pairs, strict=True))), None

    def epoch(carry: Tree, *steps: Tree) -> Tree:
        return jax.lax.scan(step, carry, steps)[0]

    run: Any = epoch
    if devices > 1:
        mesh, whole = Mesh(jax.devices("cpu")[:devices], "rows"), PartitionSpec()
        specs = whole, PartitionSpec(None, "rows"), whole, whole, whole
        run = jax.shard_map(epoch, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    run = jax.jit(run)

    def train(network: fastbp.Network, rate: float, epochs: int) -> None:
        schedule, steps = WarmUp(Cosine(rate, epochs), WARM_UP * epochs), len(X) // problem.batch
        layers = [np.vstack([W.T, b]) for W, b in zip(network.weights, network.biases, strict=True)]
        identities = [tuple(np.eye(n, dtype="f") for n in layer.shape) for layer in layers]
        states = [
            (0 * layer, 0 * layer, (0 * left, 0 * right), (left, right))
            for layer, (left, right) in zip(layers, identities, strict=True)
        ]
        carry, random = (layers, states), np.random.default_rng(0)
        for taken in np.arange(epochs * steps).reshape(epochs, steps):
            order = random.permutation(len(X)).astype(np.int32).reshape(steps, -1)
            rates = np.array([schedule(count / steps) for count in taken.tolist()], "f")
            refreshes = (taken > 0) & (
                (taken % SETTINGS.refresh == 0) | np.isin(taken, [1, 2, 4, 8])
            )
            carry = run(carry, order, rates, taken.astype("f") + 1, refreshes)
        layers = list(map(np.asarray, carry[0]))
        network.weights, network.biases = [a[:-1].T for a in layers], [a[-1] for a in layers]

    return train
