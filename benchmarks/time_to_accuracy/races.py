"""One contender's runs on one problem."""

import math
import time
from typing import NamedTuple

from .contenders import CONTENDERS, STEPS
from .problems import PROBLEMS


class Run(NamedTuple):
    seconds_to_goal: float
    """Infinity if it stalled or ran out of time."""
    iterations: int
    error: float

    def __str__(self) -> str:
        return f"{self.error:.1e} at step {self.iterations:,}"


def race(name: str, contender: str, seeds: int, limit: float) -> list[Run]:
    """A run for each seed, until so many have failed that the median cannot arrive."""
    problem, runs = PROBLEMS[name](), list[Run]()
    start = CONTENDERS[contender](problem)
    start(problem.network(seed=0))()  # It compiles.
    for seed in range(seeds):
        advance = start(network := problem.network(seed))
        seconds, iterations, error, goes_on = 0.0, 0, math.inf, True
        while goes_on and seconds < limit and not error <= problem.goal:
            before = time.perf_counter()
            goes_on = advance()
            seconds += time.perf_counter() - before
            iterations, error = iterations + STEPS, problem.error(network)
        runs.append(Run(seconds if error <= problem.goal else math.inf, iterations, error))
        if 2 * sum(run.seconds_to_goal == math.inf for run in runs) > seeds:
            break
    return runs
