"""Many small networks, each with its own weights and shuffles, trained with Adam."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastbp
from fastbp_kernels.aliases import Array

from ..contenders import Forms
from ..workloads import Workload
from . import PeerJob


class EnsembleWorkload(NamedTuple):
    workload: Workload
    members: int
    epochs: int

    def make(self) -> tuple[fastbp.Ensemble, Array, Array]:
        """y can be learned, so that the losses tell whether the training was the same."""
        work = self.workload
        X = np.random.default_rng(0).standard_normal((work.rows, work.layers[0]), np.float32)
        y = X[:, : work.layers[-1]]
        network = fastbp.Network(work.layers, work.activation, work.loss, seed=0, backend="numba")
        y = y.argmax(axis=1) if work.loss == "cross_entropy" else np.sin(y)
        return fastbp.Ensemble(network, self.members), X, y


def ours(problem: EnsembleWorkload) -> Forms:
    """Each form gives every member's loss in each epoch."""
    ensemble, X, y = problem.make()

    def fit() -> Array:
        histories = ensemble.fit(X, y, epochs=problem.epochs, batch_size=problem.workload.batch)
        return np.array([history.loss for history in histories])

    return {"fastbp": fit}


def jax_forms(problem: EnsembleWorkload) -> Forms:
    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from ..contenders.jax_jit import epoch

    work, (ensemble, X, y) = problem.workload, problem.make()
    each = [[*(W.T for W in net.weights), *net.biases] for net in ensemble.members]
    parameters = [np.stack(arrays) for arrays in zip(*each, strict=True)]
    zeros = [np.zeros_like(array) for array in parameters]
    state = parameters, zeros, zeros, np.ones(problem.members, np.float32)
    # Drawing the shuffles is left out of JAX's time.
    numbers = np.tile(np.arange(work.rows, dtype=np.int32), (problem.members, problem.epochs, 1))
    orders = np.random.default_rng(0).permuted(numbers, axis=-1)
    rows = jnp.asarray(X), jnp.asarray(y)

    def one_member(state: Any, orders: Any, X: Any, y: Any) -> Any:
        return jax.lax.scan(lambda s, order: epoch(work, True, s, X, y, order), state, orders)

    def vmapped(state: Any, orders: Any, *rows: Any) -> Any:
        return jax.vmap(lambda *own: one_member(*own, *rows))(state, orders)

    def in_turn(state: Any, orders: Any, *rows: Any) -> Any:
        return jax.lax.map(lambda own: one_member(*own, *rows), (state, orders))

    def timed(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(*arguments))[1]

    forms = {"JAX, vmap": timed(vmapped, *jax.device_put((state, orders)), *rows)}
    if problem.members % jax.device_count("cpu") == 0:
        mesh, split = Mesh(jax.devices("cpu"), "members"), PartitionSpec("members")
        specs = split, split, PartitionSpec(), PartitionSpec()
        placed = jax.device_put((state, orders, X, y), tuple(NamedSharding(mesh, s) for s in specs))
        for name, function in (("vmap", vmapped), ("members in turn", in_turn)):
            on_cores = jax.shard_map(
                function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False
            )
            forms[f"JAX, sharded, {name}"] = timed(on_cores, *placed)
    return forms


def forms(problem: EnsembleWorkload, library: str) -> Forms:
    return {"fastbp": ours, "jax": jax_forms}[library](problem)


def job(name: str, description: str, problem: EnsembleWorkload) -> PeerJob:
    # Each library shuffles in its own way.
    return PeerJob(name, description, functools.partial(forms, problem), ("jax",), tolerance=0.05)


JOBS = [
    job(
        "ensemble-tiny",
        "64 networks 8-32-32-1, 2,048 rows, batch 32, 5 epochs",
        EnsembleWorkload(
            Workload("tiny", (8, 32, 32, 1), "relu", "squared_error", 2048, 32), 64, 5
        ),
    ),
    job(
        "ensemble-tabular",
        "16 networks 54-64-64-7, 16,384 rows, batch 256, 1 epoch",
        EnsembleWorkload(
            Workload("tabular", (54, 64, 64, 7), "relu", "cross_entropy", 16_384, 256), 16, 1
        ),
    ),
]
