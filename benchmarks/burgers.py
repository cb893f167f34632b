"""The problem of `examples/burgers.py`: how soon fastbp and PyTorch reach a given error."""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastbp
from fastbp_kernels.aliases import Array

from .harness import in_new_process
from .jobs.derivatives import PROBLEMS, forward_by_hand, output
from .report import markdown_header, markdown_row

STEPS, CHECKED_EVERY, GOAL = 5000, 100, 2e-3
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "burgers.py"))

Solver = tuple[Callable[[], object], Callable[[Array], Array]]
"""A function that takes `CHECKED_EVERY` more steps, and one that predicts."""


def ours(seed: int) -> Solver:
    net, inside, edge, u_edge = EXAMPLE["problem"](seed)

    def objective() -> Any:
        return net.gradients(inside, loss=EXAMPLE["burgers"]) + 2 * net.gradients(edge, u_edge)

    objective()  # It compiles.
    optimizer = fastbp.LBFGS(memory=50, tolerance=0)
    return lambda: net.minimize(objective, optimizer, steps=CHECKED_EVERY), net.predict


def pytorch(seed: int) -> Solver:
    """From the same weights, with the residual derived by hand and compiled."""
    import torch

    net, *arrays = EXAMPLE["problem"](seed)
    inside, edge, u_edge, mean, spread = (
        torch.tensor(array, dtype=torch.float32)
        for array in (*arrays, net.layers[0].mean, net.layers[0].spread)
    )
    learned = [torch.tensor(array, requires_grad=True) for array in net.weights + net.biases]

    def unscaled() -> list[Any]:
        """With the scaling of X taken into the first layer."""
        W, depth = learned[0] / spread, len(learned) // 2
        return [W, *learned[1:depth], learned[depth] - W @ mean, *learned[depth + 1 :]]

    @torch.compile  # type: ignore[untyped-decorator]
    def cost() -> Any:
        residuals = forward_by_hand(torch, PROBLEMS["burgers"], unscaled(), inside, inside)
        return residuals / len(inside) + (output(torch, unscaled(), edge) - u_edge).square().mean()

    def closure() -> Any:
        optimizer.zero_grad()
        (total := cost()).backward()
        return total.detach()

    optimizer = torch.optim.LBFGS(
        learned,
        max_iter=CHECKED_EVERY,
        max_eval=10 * CHECKED_EVERY,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=50,
        line_search_fn="strong_wolfe",
    )
    closure()  # It compiles.
    return (
        lambda: optimizer.step(closure),
        lambda X: output(torch, unscaled(), torch.tensor(X, dtype=torch.float32)).detach().numpy(),
    )


def solve(library: str, seed: int) -> tuple[float, float, float]:
    """The seconds until the error met the goal, those for all the steps, and the last error."""
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100))
    points, wanted = np.column_stack([x.ravel(), t.ravel()]), EXAMPLE["exact"](x, t).ravel()
    advance, predict = {"fastbp": ours, "PyTorch": pytorch}[library](seed)
    seconds, reached = 0.0, np.inf
    for _ in range(STEPS // CHECKED_EVERY):
        start = time.perf_counter()
        advance()
        seconds += time.perf_counter() - start
        error = float(np.sqrt(np.sum((predict(points).ravel() - wanted) ** 2) / np.sum(wanted**2)))
        reached = min(reached, seconds) if error <= GOAL else reached
    return reached, seconds, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print(
        markdown_header("median", f"s to {GOAL:g}", f"s for {STEPS:,} steps", "relative L2 error")
    )
    for library in ("fastbp", "PyTorch"):
        runs = [in_new_process(solve, library, seed) for seed in seeds]
        reached, seconds, error = map(statistics.median, zip(*runs, strict=True))
        errors = ", ".join(f"{run[2]:.1e}" for run in runs)
        print(markdown_row(library, f"{reached:.1f}", f"{seconds:.1f}", f"{error:.1e} ({errors})"))


if __name__ == "__main__":
    main()
