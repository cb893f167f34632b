"""`fit` and `minimize`: each makes its runs, and hands them to the loop."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from fastbp_kernels.backend import ArrayBackend

from .._calls.binding import dispatched_fit
from .._calls.gradients import Gradients
from .._data.columns import Columns, ElementError
from .._data.datasets import Dataset
from .._data.observations import Given
from .._dispatch import CallSize, rows_of
from .._ranks import ALONE, Ranks
from .._state.engines import EngineChoice
from .._state.model import Model
from .callbacks import Callbacks
from .checkpoints import Checkpoint
from .epochs import Epochs
from .history import History
from .identity import Identity, KnownDigests
from .loop import loop, train_alone
from .members import train_members
from .metrics import Metric
from .objectives import MeanCost, UsersCost
from .optimizers import Optimizer
from .quasi_newton import Iterations, QuasiNewton
from .runs import Run
from .settings import FitSettings
from .steps import Steps
from .threads import QUIET_BLAS
from .trainers import Trainer
from .training_data import TrainingData

STEPS_IN_CHUNKS = 1024
"""What an epoch of chunks is taken to have, when its backend is chosen."""


def fit(
    models: Sequence[Model],
    settings: Sequence[FitSettings],
    given: Given,
    histories: Sequence[History],
    *,
    ranks: Ranks = ALONE,
    is_ensemble: bool = False,
) -> None:
    """Train each model by its settings, which have been checked, and fill in its history."""
    first, X = models[0], given.X
    batch_size = settings[0].batch_size if settings[0].takes_steps else None
    rows = rows_of(X)
    if given.y is None and isinstance(X, list | tuple):
        rows = sum(rows_of(chunk[0]) for chunk in X if isinstance(chunk, list | tuple) and chunk)
    elif isinstance(X, Iterator):
        rows = 0  # It stays on the CPU, since it could not be read again if a card failed.
    elif given.y is None and not hasattr(X, "shape"):
        # The rows of other chunks are known only once they are read, so the size of a step decides.
        rows = STEPS_IN_CHUNKS * (batch_size or 0)
    dispatched_fit(
        models,
        X,
        CallSize(first.plan, "fit", rows, batch_size, len(models)),
        lambda backend: _fit_on(backend, models, settings, given, histories, ranks, is_ensemble),
        ranks,
    )


def _fit_on(
    backend: ArrayBackend,
    models: Sequence[Model],
    settings: Sequence[FitSettings],
    given: Given,
    histories: Sequence[History],
    ranks: Ranks,
    is_ensemble: bool,
) -> None:
    common, row_ranks = settings[0], ALONE if is_ensemble else ranks
    if ranks.size > 1:
        ranks.insist_on("settings", [each.common_to_ranks() for each in settings])
    threads, divided = backend.divided(len(models[ranks.rank :: ranks.size]))
    choice = models[0].engines.on(backend).with_loss(models[0].plan, common.loss)

    by_columns: dict[Columns, TrainingData] = {}
    for model in models:
        if (columns := model.progress.columns) not in by_columns:
            by_columns[columns] = TrainingData(
                given, settings, model.plan, choice, columns, row_ranks
            )
    bound = [by_columns[model.progress.columns] for model in models]
    try:
        datasets = [
            training_data.datasets(own, model.progress.seed)
            for training_data, own, model in zip(bound, settings, models, strict=True)
        ]
    except ElementError as error:
        bound[0].columns.add_name(error)
        raise
    if not any(each.takes_steps for each in settings):
        common.refuse_batches(max(training.count or 0 for training, _ in datasets))
    # Networks take turns on rows that come a window at a time, and then each has every thread.
    if all(training.is_resident for training, _ in datasets):
        choice = choice.on(divided)
    else:
        threads = 1
    if ranks.size > 1:
        for model, first in zip(models, ranks.share([m.snapshot() for m in models]), strict=True):
            if ranks.rank:
                model.restore(first)
    runs = [
        _run(*each, choice)
        for each in zip(models, settings, bound, datasets, histories, strict=True)
    ]

    def call_back() -> object:
        return common.callback and common.callback(list(histories) if is_ensemble else histories[0])

    def reread_rows() -> None:
        for training_data in by_columns.values():
            training_data.reread()

    callbacks = checkpoint = None
    has_checkpoint = ranks.share(common.checkpoint is not None)
    if callable(common.metric) or any(ranks.gather(common.callback is not None)):
        reread = reread_rows if common.callback_may_edit_rows else None
        callbacks = Callbacks(runs, call_back, ranks, reread, has_checkpoint or ranks.size > 1)
    if has_checkpoint or (is_ensemble and ranks.size > 1):
        known: KnownDigests = {}
        identities = [
            Identity(*each, known) for each in zip(models, settings, datasets, strict=True)
        ]
        if is_ensemble:
            rows = [identity.digests for identity in identities]
            ranks.insist_on("rows, since an ensemble shares out its members", rows)
        if has_checkpoint:
            checkpoint = Checkpoint(runs, identities, callbacks, common, ranks, is_ensemble)

    train = functools.partial(train_alone, runs[0])
    if is_ensemble:
        train = functools.partial(train_members, runs, threads, ranks)
    uses_blas = backend.threads and any(
        not each.takes_steps or each.optimizer.kind == "soap" for each in settings
    )
    try:
        with QUIET_BLAS if uses_blas else contextlib.nullcontext():
            loop(runs, train, callbacks, checkpoint, ranks.rank == 0 and common.progress_bar)
    except ElementError as error:
        bound[0].columns.add_name(error)
        raise


def minimize(
    model: Model,
    function: Callable[[], Gradients],
    optimizer: Optimizer | QuasiNewton,
    *,
    steps: int,
    callback: Callable[[History], object] | None,
    progress_bar: bool | None,
    restart: bool,
) -> History:
    objective, history = UsersCost(model, function), History()
    trainer: Trainer
    if isinstance(optimizer, QuasiNewton):
        trainer = Iterations(model, optimizer, objective)
    else:
        trainer = Steps(model, optimizer, objective)
    run = Run(model, trainer, steps, restart, history=history)
    callbacks = Callbacks([run], functools.partial(callback, history), ALONE) if callback else None
    with QUIET_BLAS if model.backend.threads else contextlib.nullcontext():
        loop([run], functools.partial(train_alone, run), callbacks, progress_bar=progress_bar)
    return history


def _run(
    model: Model,
    settings: FitSettings,
    training_data: TrainingData,
    datasets: tuple[Dataset, Dataset | None],
    history: History,
    choice: EngineChoice,
) -> Run:
    (data, held_out), validation = datasets, None
    if held_out:
        validation = MeanCost(model, choice.changed(forward_only=True), held_out)
    trainer: Trainer
    if isinstance(optimizer := settings.optimizer, QuasiNewton):
        trainer = Iterations(model, optimizer, MeanCost(model, choice, data, settings.l2))
    else:
        choice = choice.changed(dropout=settings.dropout) if settings.dropout else choice
        trainer = Epochs(model, settings, choice, data, validation)
    metric = None
    if settings.metric is not None:
        metric = Metric(settings.metric, model.plan, choice.changed(dropout=()), held_out or data)
    epochs, restart, patience = settings.epochs, settings.restart, settings.patience
    return Run(
        model, trainer, epochs, restart, patience, validation, metric, training_data, history
    )
