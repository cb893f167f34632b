"""What a call would run: its route, its graph and its program or kernels."""

from typing import Any, NamedTuple

from fastbp_kernels.engine import Engine, Route, Stages
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.listing import describe

from .. import _arguments
from .._model.architecture import LossLike
from .._model.model import Model
from .._model.units import gradient_unit
from .lbfgs import LBFGS
from .optimizers import Adam, Optimizer
from .settings import check_optimizer_and_callback, dropout_rates


class Call(NamedTuple):
    engine: Engine
    task: str
    stages: Stages
    inputs: bool

    def route(self) -> Route:
        return self.engine.route(self.task, stages=self.stages, inputs=self.inputs)

    def source(self, rows: int, step: int | None) -> str:
        engine, task, stages, inputs = self
        if step is not None:
            return engine.source(task, stages, inputs, rows, _arguments.whole("step", step, 0))
        if task == "predict":
            graph = tasks.prediction(engine.plan)
        else:
            graph = tasks.gradient(engine.plan, tasks.usual_rows(engine.plan), inputs)
        code = engine.source(task, stages, inputs, rows)
        return f"# The graph\n{describe(graph)}\n\n# On {engine.backend.name}\n{code}"


def call(
    model: Model,
    task: str,
    *,
    loss: LossLike | None = None,
    inputs: bool = False,
    optimizer: Optimizer | LBFGS = Adam(),  # noqa: B008
    l2: float = 0.0,
    dropout: Any = 0.0,
) -> Call:
    choice = model.engines.with_loss(model.plan, loss)
    if _arguments.one_of("task", task, ("gradients", "predict", "fit")) != "fit":
        return Call(choice.engine(model.plan), task, (), bool(inputs))
    check_optimizer_and_callback(optimizer, None)
    rates = dropout_rates(dropout, len(model.architecture.hidden))
    engine = choice.changed(dropout=rates).engine(model.plan)
    if isinstance(optimizer, LBFGS):
        return Call(engine, "gradients", (), False)
    return Call(engine, task, optimizer.stages(l2=l2, unit=gradient_unit(engine.plan)), False)
