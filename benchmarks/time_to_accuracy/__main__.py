"""Race BFGS to an error, against the same method over JAX's gradient and PyTorch's L-BFGS."""

import argparse
import math
import statistics

from ..environment import blas_note
from ..harness import in_new_process
from ..report import markdown_header, markdown_row
from .contenders import CONTENDERS
from .problems import PROBLEMS
from .races import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, default=3, help="how many, from 0")
    parser.add_argument("--limit", type=float, help="seconds for a run; by default the problem's")
    options = parser.parse_args()
    print(blas_note(), end="\n\n")
    print(markdown_header("problem", "goal", "contender", "median, s", "× fastbp", "each seed"))
    for name in options.problems:
        problem, ours = PROBLEMS[name](), math.inf
        limit = options.limit or problem.limit
        for contender in options.contenders:
            runs = in_new_process(race, name, contender, options.seeds, limit)
            seconds = statistics.median(run.seconds_to_goal for run in runs)
            ours = seconds if contender == "fastbp" else ours
            median, ratio = f"{seconds:.2f}", f"{seconds / ours:.1f}×"
            if seconds == math.inf:
                median, ratio = f"never, in {limit:g}", f"over {limit / ours:.1f}×"
            cells = median, ratio if ours < math.inf else "", "; ".join(map(str, runs))
            print(markdown_row(name, f"{problem.goal:g}", contender, *cells), flush=True)


if __name__ == "__main__":
    main()
