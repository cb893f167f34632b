"""What a call would run: its route, its graph and its program or kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastbp_kernels.engine import Engine, Route, Stages
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.listing import describe

from .. import _arguments
from .._architecture.architecture import LossLike
from .._architecture.magnitude import gradient_magnitude
from .._dispatch import CallSize
from .._state.model import Model
from .optimizers import Adam, Optimizer
from .quasi_newton import QuasiNewton
from .settings import check_optimizer_and_callback, dropout_rates
from .updates import stages_for

KEYWORDS = {
    "gradients": {"loss", "inputs", "l2"},
    "predict": set(),
    "fit": {"loss", "optimizer", "batch_size", "l2", "dropout"},
}
"""For each task, those that decide what it runs."""


def route(model: Model, task: str, rows: int, **settings: Any) -> Route:
    _check_keywords(task, settings)
    with _call(model, task, rows, **settings) as (engine, task, stages, inputs, choice):
        name, reason = engine.route(task, stages=stages, inputs=inputs)
    return Route(name, f"on {engine.backend.name}, since {choice}; {reason}" if choice else reason)


def source(model: Model, task: str, rows: int, step: int | None, **settings: Any) -> str:
    _check_keywords(task, settings)
    with _call(model, task, rows, **settings) as (engine, task, stages, inputs, _):
        code, plan = engine.source(task, stages, inputs, rows, step), engine.plan
    if step is not None:
        return code
    if task == "predict":
        graph = tasks.prediction(plan)
    else:
        graph = tasks.gradient(plan, tasks.usual_rows(plan), inputs)
    return f"# The graph\n{describe(graph)}\n\n# On {engine.backend.name}\n{code}"


def _check_keywords(task: str, settings: dict[str, Any]) -> None:
    for name in settings.keys() - _arguments.choice("task", task, KEYWORDS):
        raise TypeError(f"{name} has no effect on what {task} runs: leave it out")


@contextmanager
def _call(
    model: Model,
    task: str,
    rows: int,
    *,
    loss: LossLike | None = None,
    inputs: bool = False,
    optimizer: Optimizer | QuasiNewton = Adam(),  # noqa: B008
    batch_size: int | None = 256,
    l2: float = 0.0,
    dropout: Any = 0.0,
) -> Iterator[tuple[Engine, str, Stages, bool, str]]:
    """The engine, its task, the update's stages, `inputs`, and why the backend was chosen."""
    trains = task == "fit"
    check_optimizer_and_callback(optimizer, None)
    takes_steps = trains and isinstance(optimizer, Optimizer)
    size = CallSize(model.plan, task, rows, batch_size if takes_steps else None)
    backend, reason = model.dispatcher.choose(None, size)
    choice = model.engines.on(backend).with_loss(model.plan, loss)
    if trains:
        choice = choice.changed(dropout=dropout_rates(dropout, len(model.architecture.hidden)))
    with backend.active():
        engine = choice.engine(model.plan)
        if trains and isinstance(optimizer, Optimizer):
            stages, _ = stages_for(model, optimizer, gradient_magnitude(engine.plan), l2)
            yield engine, task, stages, False, reason
        else:
            yield engine, "gradients" if trains else task, (), bool(inputs), reason
