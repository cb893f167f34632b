"""Each contender compiles for a problem, and gives a function that starts to train a network."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import fastbp
from fastbp._adapting import as_gradients, flat_parameters, plan_of

from ..harness import median_seconds
from ..jobs.derivatives import forward_by_hand, output
from .problems import Problem, Term

STEPS = 100
"""The iterations between two looks at the error, which are not timed."""

Advance: TypeAlias = Callable[[], bool]
"""Takes a network up to `STEPS` further, and says whether it could go on."""

Contender: TypeAlias = Callable[[fastbp.Network], Advance]


def with_bfgs(network: fastbp.Network, objective: Callable[[], fastbp.Gradients]) -> Advance:
    def advance() -> bool:
        history = network.minimize(objective, fastbp.BFGS(), steps=STEPS, progress_bar=False)
        return history.reason == "epochs"

    return advance


def ours(problem: Problem) -> Contender:
    losses = [term.residual and fastbp.RowLoss(term.residual.of_row) for term in problem.terms]

    def objective(network: fastbp.Network) -> fastbp.Gradients:
        parts = []
        for term, loss in zip(problem.terms, losses, strict=True):
            gradients = network.gradients(term.X, term.y, loss=loss)
            parts.append(gradients if term.weight == 1 else term.weight * gradients)
        return functools.reduce(operator.add, parts)

    return lambda network: with_bfgs(network, functools.partial(objective, network))


def summed_loss(xp: Any, term: Term, parameters: list[Any], X: Any, y: Any) -> Any:
    """Of some of a term's rows, with the residual's derivatives by hand."""
    if term.residual:
        return forward_by_hand(xp, term.residual, parameters, X, y)
    return 0.5 * ((output(xp, parameters, X) - y[:, 0]) ** 2).sum()


def unscaled(parameters: list[Any], mean: Any, spread: Any) -> list[Any]:
    """The weights and then the biases, with the scaling of X taken into the first layer."""
    W, depth = parameters[0] / spread, len(parameters) // 2
    return [W, *parameters[1:depth], parameters[depth] - W @ mean, *parameters[depth + 1 :]]


def over_jax(problem: Problem) -> Contender:
    """The same `BFGS`, over the quickest of JAX's gradients, which is flat and needs no packing."""
    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from ..contenders.jax_jit import fold

    jax.config.update("jax_enable_x64", True)
    network = problem.network(seed=0)
    plan, theta = plan_of(network), flat_parameters(network)
    scaling = [plan.slots[f"layers.0.{name}"].view(theta) for name in ("mean", "spread")]

    def share_of_cost(theta: Any, term: Term, X: Any, y: Any) -> Any:
        parameters = unscaled(plan.weights(theta) + plan.biases(theta), *scaling)
        return summed_loss(jnp, term, parameters, X, y) * (term.weight / len(term.X))

    def gradient_and_cost(chunk: int, theta: Any, rows: Sequence[Any]) -> Any:
        def add(term: Term, total: Any, X: Any, y: Any) -> Any:
            cost, gradient = jax.value_and_grad(share_of_cost)(theta, term, X, y)
            return total + jnp.append(gradient, cost)

        total = jnp.zeros(len(theta) + 1)
        for term, (X, y) in zip(problem.terms, rows, strict=True):
            total = fold(functools.partial(add, term), total, min(chunk, len(X)), X, y)
        return total

    def on_cores(cores: int, chunk: int) -> Callable[[Any], Any]:
        mesh = Mesh(jax.devices("cpu")[:cores], "rows")
        whole, by_rows = PartitionSpec(), PartitionSpec("rows")
        rows = jax.device_put([term[:2] for term in problem.terms], NamedSharding(mesh, by_rows))
        sharded = jax.shard_map(
            lambda *arrays: jax.lax.psum(gradient_and_cost(chunk, *arrays), "rows"),
            mesh=mesh,
            in_specs=(whole, by_rows),
            out_specs=whole,
            check_vma=False,
        )
        jitted = jax.jit(sharded)
        return lambda theta: np.asarray(jitted(theta, rows))

    # Each core takes an equal share of each term's rows. One device alone still uses every core.
    cores = int(np.gcd.reduce([jax.device_count("cpu"), *(len(term.X) for term in problem.terms)]))
    forms = [on_cores(count, chunk) for count in {1, cores} for chunk in (250, 1000)]
    for form in forms:
        form(theta)
    quickest = min(forms, key=lambda form: median_seconds(functools.partial(form, theta), 0.2))

    def objective(network: fastbp.Network) -> fastbp.Gradients:
        result = quickest(flat_parameters(network))
        return as_gradients(network, result[:-1], float(result[-1]))

    return lambda network: with_bfgs(network, functools.partial(objective, network))


def pytorch(problem: Problem) -> Contender:
    """Its own L-BFGS with a memory of 50, over a compiled cost."""
    import torch

    scaled = fastbp.Scaled(problem.terms[0].X)
    scaling = [torch.tensor(each, dtype=torch.float64) for each in (scaled.mean, scaled.spread)]
    rows = [(torch.tensor(term.X), torch.tensor(term.y)) for term in problem.terms]

    @torch.compile  # type: ignore[untyped-decorator]
    def cost(learned: list[Any]) -> Any:
        parameters = unscaled(learned, *scaling)
        return sum(
            summed_loss(torch, term, parameters, X, y) * (term.weight / len(X))
            for term, (X, y) in zip(problem.terms, rows, strict=True)
        )

    def start(network: fastbp.Network) -> Advance:
        # These share the network's memory, so it predicts with what PyTorch has learned.
        learned = [torch.from_numpy(a).requires_grad_() for a in network.weights + network.biases]
        optimizer = torch.optim.LBFGS(
            learned,
            max_iter=STEPS,
            max_eval=10 * STEPS,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=50,
            line_search_fn="strong_wolfe",
        )

        def closure() -> Any:
            optimizer.zero_grad()
            (total := cost(learned)).backward()
            return total.detach()

        def advance() -> bool:
            before = flat_parameters(network).copy()
            optimizer.step(closure)
            return not np.array_equal(before, flat_parameters(network))

        return advance

    return start


CONTENDERS = {"fastbp": ours, "jax": over_jax, "pytorch": pytorch}
