"""How long a new process takes to train, with the kernel cache empty and then warm.

The clock starts once NumPy, and for iris scikit-learn, have been imported. It includes importing
fastbp. Run it from a clone, for the README's example.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .report import markdown_header, markdown_row

REPEATS = 5

TIMED = """
import time
{setup}
start, cpu_start = time.perf_counter(), time.process_time()
{job}
print(time.perf_counter() - start, time.process_time() - cpu_start)
"""

IRIS = TIMED.format(
    setup="import sklearn.datasets, sklearn.neural_network\n"
    "X, y = sklearn.datasets.load_iris(return_X_y=True)",
    job="from fastbp.sklearn import MLPClassifier\nMLPClassifier(random_state=0).fit(X, y)",
)


def readme_example() -> str:
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    first_example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    return TIMED.format(setup="import numpy", job=first_example)


def seconds(program: str, cache: str) -> list[float]:
    """By the clock, and of the CPU."""
    command = [sys.executable, "-W", "ignore", "-c", program]
    output = subprocess.check_output(command, env=os.environ | {"FASTBP_CACHE_DIR": cache})
    return [float(number) for number in output.split()[-2:]]


def main() -> None:
    print(markdown_header("program", "empty cache, s", "its CPU time", "warm, s", "its CPU time"))
    for name, program in {"iris": IRIS, "the README's example": readme_example()}.items():
        runs = []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as cache:
                runs.append([*seconds(program, cache), *seconds(program, cache)])
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        print(markdown_row(name, *(f"{median:.2f}" for median in medians)), flush=True)


if __name__ == "__main__":
    main()
