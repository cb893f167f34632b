"""fastbp's cupy backend, on the route that it chooses."""

import importlib

from ..workloads import Workload
from . import Forms
from .ours import call


def forms(workload: Workload, task: str, device: str, name: str = "fastbp cupy") -> Forms:
    X, y, _, _ = workload.problem()
    on_card = map(importlib.import_module("cupy").asarray, (X, y))
    places = {name: tuple(on_card), f"{name}, host arrays": (X, y)}
    return {
        label: call(workload.network("cupy"), task, rows, targets, workload)
        for label, (rows, targets) in places.items()
    }
