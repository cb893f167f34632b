"""fastbp's cupy backend, on the route that it chooses."""

import importlib
from collections.abc import Callable
from typing import Any

from fastbp_kernels.aliases import Array

from .. import operations
from ..workloads import Workload
from . import Forms
from .ours import call


def forms(workload: Workload, task: str, device: str, name: str = "fastbp cupy") -> Forms:
    X, y, _, _ = workload.problem()
    return forms_on(workload, task, X, y, name)


def forms_on(workload: Workload, task: str, X: Array, y: Array, name: str = "fastbp cupy") -> Forms:
    cupy = importlib.import_module("cupy")

    def operation(arrays: list[Array]) -> Callable[[], Any]:
        launch = operations.call(workload, "cupy", task, arrays)

        def finished() -> Any:
            result = launch()
            cupy.cuda.get_current_stream().synchronize()
            return result

        return finished

    def whole_network(arrays: list[Array]) -> Callable[[], Any]:
        rows, targets = arrays
        return call(workload.network("cupy"), task, rows, targets, workload)

    if task in operations.OPERATIONS:
        form, on_host = operation, operations.operands(workload, task, X)
    else:
        form, on_host = whole_network, [X, y]
    on_card = [cupy.asarray(array) for array in on_host]
    return {name: form(on_card), f"{name}, host arrays": form(on_host)}
