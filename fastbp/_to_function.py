"""What `Network.to_function` and `Ensemble.to_function` share."""

from collections.abc import Callable, Iterable

from fastbp_kernels.aliases import Array
from fastbp_kernels.forks import uninterrupted
from fastbp_kernels.one_row import Member

from . import _arguments
from ._state.model import Model

_IS_JACOBIAN = {"predict": False, "jacobian": True}


def to_function(models: Iterable[Model], task: str) -> Callable[..., Array]:
    jacobian = _arguments.choice("task", task, _IS_JACOBIAN)
    with uninterrupted():  # llvmlite and Numba are slow to import.
        from fastbp_kernels.cpu.codegen import versions

        with versions.blamed_for_errors():
            from fastbp_kernels.cpu.function import Function
    members = [Member(model.plan, model.snapshot(training=False).theta) for model in models]
    return Function.of(members, jacobian)
