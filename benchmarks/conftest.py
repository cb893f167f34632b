"""The options of `pytest benchmarks`."""

from dataclasses import replace

import pytest

from .environment import blas_note
from .workloads import OWN_ROWS, STANDARD, Workload


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fastbp")
    group.addoption("--layers", type=int, nargs="+", help="your own network, such as 54 64 7")
    group.addoption("--rows", type=int, nargs="+", help="instead of each workload's own")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line(blas_note())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    layers, counts = metafunc.config.getoption("layers"), metafunc.config.getoption("rows")
    chosen = list(STANDARD)
    if layers:
        name = "-".join(map(str, layers))
        chosen = [Workload(name, tuple(layers), "relu", "squared_error", OWN_ROWS, batch=256)]
    chosen = [replace(each, rows=rows) for each in chosen for rows in counts or [each.rows]]
    metafunc.parametrize("workload", chosen, ids=lambda each: f"{each.name}-{each.rows}rows")
