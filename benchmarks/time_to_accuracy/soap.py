"""Race SOAP to the error that Adam has after its full run, and against the same method in JAX.

The rate falls to zero over a run, so a shorter run is not the start of a longer one. Each length is
therefore a run of its own. The first seed chooses each optimizer's rate, and figures are medians.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeAlias

import fastbp
from fastbp_kernels.cpu.threads import default_count

from ..environment import blas_note
from ..harness import in_new_process
from ..report import BLUE, ORANGE, markdown_header, markdown_row, save_svg
from .minibatch_problems import MINIBATCH_PROBLEMS, Problem

RATES, SEEDS = (3e-3, 1e-2, 3e-2, 6e-2), 3
FIRST_DIVISOR = 32
"""SOAP's first run is so many times shorter than Adam's."""

Trainer: TypeAlias = Callable[[fastbp.Network, float, int], None]


class Result(NamedTuple):
    epochs: int
    rate: float
    seconds: float
    error: float

    def __str__(self) -> str:
        return f"{self.error:.1e} in {self.seconds:.2f} s ({self.epochs} epochs at {self.rate:g})"


def measured(
    problem: Problem, train: Trainer, epochs: int, rates: Sequence[float], seeds: int = SEEDS
) -> Result:
    def once(rate: float, seed: int) -> Result:
        network, start = problem.network(seed), time.perf_counter()
        train(network, rate, epochs)
        return Result(epochs, rate, time.perf_counter() - start, problem.error(network))

    best = min((once(rate, 0) for rate in rates), key=lambda result: result.error)
    *_, seconds, errors = zip(best, *(once(best.rate, s) for s in range(1, seeds)), strict=True)
    return Result(epochs, best.rate, statistics.median(seconds), statistics.median(errors))


def ours(make: Callable[[], Problem], draws: bool) -> tuple[list[Result], list[Result]]:
    """Adam's runs and SOAP's. The last of each decides the race, and any others are for a chart."""
    problem = make()

    def trainer(kind: type) -> Trainer:
        problem.fit(problem.network(0), kind, RATES[0], 2)  # It compiles.
        return lambda network, rate, epochs: problem.fit(network, kind, rate, epochs)

    adam, soap, soaps = trainer(fastbp.Adam), trainer(fastbp.SOAP), []
    goal = measured(problem, adam, problem.epochs, RATES)

    # The runs double until one arrives. Bisection then finds the shortest, to within a tenth.
    too_few, enough = 0, math.inf
    epochs = max(1, problem.epochs // FIRST_DIVISOR)
    while too_few < min(problem.epochs, 0.9 * enough) and too_few < epochs < enough:
        soaps.append(measured(problem, soap, epochs, RATES))
        too_few, enough = (too_few, epochs) if soaps[-1].error <= goal.error else (epochs, enough)
        epochs = (
            min(problem.epochs, 2 * epochs) if enough == math.inf else int(too_few + enough) // 2
        )
    soaps.sort(key=lambda result: (result.epochs == enough, result.epochs))
    shorter = [problem.epochs // divisor for divisor in (16, 4) if draws]
    return [*(measured(problem, adam, n, [goal.rate]) for n in shorter), goal], soaps


def in_jax(make: Callable[[], Problem], like: Result) -> Result:
    """The same run, in the quicker of JAX's two forms."""
    from .soap_in_jax import trainer

    problem = make()
    forms = [trainer(problem, devices) for devices in sorted({1, default_count()})]
    for form in forms:
        form(problem.network(0), like.rate, 2)  # It compiles.
    best = min(forms, key=lambda form: measured(problem, form, 2, [like.rate], 1).seconds)
    return measured(problem, best, like.epochs, [like.rate])


def chart(curves: dict[str, tuple[list[Result], list[Result]]], path: Path) -> None:
    from matplotlib import ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.1 * len(curves), 3), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for panel, (name, pair) in zip(panels, curves.items(), strict=True):
        for label, color, results in zip(("Adam", "SOAP"), (ORANGE, BLUE), pair, strict=True):
            *_, seconds, errors = zip(*sorted(results), strict=True)
            panel.loglog(seconds, errors, "o-", color=color, markersize=4, label=label)
        panel.axhline(pair[0][-1].error, color="grey", linestyle=":")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.set(title=name, xlabel="seconds for the whole run")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("relative error")
    panels[0].legend(frameon=False)
    save_svg(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    smooth = ["field", "surrogate", "helmholtz"]
    parser.add_argument("--problems", nargs="+", choices=MINIBATCH_PROBLEMS, default=smooth)
    parser.add_argument("--letter", type=Path, help="an .npz file of X and y, for that problem")
    parser.add_argument("--chart", type=Path, help="an .svg file for error against time")
    options, curves = parser.parse_args(), {}
    if "letter" in options.problems and not options.letter:
        parser.error("the problem letter needs --letter")

    print(blas_note(), end="\n\n")
    print(markdown_header("problem", "Adam", "SOAP", "sooner", "SOAP in JAX", "over JAX"))
    for name in options.problems:
        make = functools.partial(MINIBATCH_PROBLEMS[name], *[options.letter] * (name == "letter"))
        curves[name] = (*_, adam), (*_, soap) = in_new_process(ours, make, bool(options.chart))
        sooner = f"{adam.seconds / soap.seconds:.1f}×" if soap.error <= adam.error else "never"
        against_jax = ["", ""]
        if name in smooth and find_spec("jax"):
            peer = in_new_process(in_jax, make, soap)
            against_jax = [str(peer), f"{peer.seconds / soap.seconds:.1f}×"]
        print(markdown_row(name, adam, soap, sooner, *against_jax), flush=True)
    if options.chart:
        chart(curves, options.chart)


if __name__ == "__main__":
    main()
