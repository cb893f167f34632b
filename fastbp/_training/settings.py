"""The keywords of `Network.fit`, and their checks."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, Self

from fastbp_kernels.aliases import Array

from .. import _arguments
from .._data.observations import ClassWeight
from .._state.clocks import coarse_digest
from .._storage.files import PathLike
from .optimizers import Optimizer
from .quasi_newton import QuasiNewton


class _Default(int):
    """A number that the caller has not given."""


BATCH_SIZE = _Default(256)


class FitSettings(NamedTuple):
    """`Network.fit` and `Ensemble.fit` document each."""

    epochs: int
    batch_size: int | None
    optimizer: Any
    loss: Any = None
    l2: Any = 0.0
    shuffle: bool = False
    class_weight: ClassWeight = None
    dropout: Any = 0.0
    validation: Any = None
    patience: int | None = None
    metric: Any = None
    average: float = 0.0
    callback: Callable[[Any], object] | None = None
    progress_bar: bool | None = False
    checkpoint: PathLike | None = None
    resume: bool = False
    restart: bool = False
    rows: Any = None
    validation_rows: Any = None
    epoch_order: Callable[[], Array] | None = None
    """In place of `shuffle`, an estimator may give each epoch's order of rows."""
    callback_may_edit_rows: bool = True

    @property
    def takes_steps(self) -> bool:
        return isinstance(self.optimizer, Optimizer)

    @property
    def validation_share(self) -> float:
        """Of the rows, or 0 if `validation` is not a number."""
        return float(self.validation) if isinstance(self.validation, numbers.Real) else 0.0

    @property
    def looks_at_each_epoch(self) -> bool:
        """Whether the parameters after each are needed."""
        return self.patience is not None or self.metric is not None

    @property
    def metric_name(self) -> str | None:
        return (
            getattr(self.metric, "__name__", "function") if callable(self.metric) else self.metric
        )

    def batch_size_for(self, count: int | None) -> int:
        """For so many rows. Their number is unknown only for chunks, which need a batch size."""
        return min(size for size in (self.batch_size, count) if size is not None)

    def shuffles(self, count: int | None) -> bool:
        """The order within a single batch makes no difference."""
        has_batches = count is None or self.batch_size_for(count) < count
        return bool(self.shuffle) and self.takes_steps and has_batches

    def checked(self, hidden_layers: int) -> Self:
        """With plain numbers, and with `dropout` as `dropout_rates` gives it."""
        batch_size, patience, validation = self.batch_size, self.patience, self.validation
        if batch_size is BATCH_SIZE and not self.takes_steps:
            batch_size = None
        checked = self._replace(
            epochs=_arguments.whole("epochs", self.epochs, 0),
            batch_size=None
            if batch_size is None
            else _arguments.whole("batch_size", batch_size, 1),
            l2=_arguments.non_negative("l2", self.l2),
            dropout=dropout_rates(self.dropout, hidden_layers),
            average=_arguments.non_negative("average", self.average or 0, below=1),
            patience=None if patience is None else _arguments.whole("patience", patience, 1),
        )
        check_optimizer_and_callback(self.optimizer, self.callback)
        if checked.dropout and isinstance(self.optimizer, QuasiNewton):
            name = type(self.optimizer).__name__
            raise ValueError(f"dropout must be 0 for {name}, whose line search needs a fixed cost")
        if checked.average and not self.takes_steps:
            name = type(self.optimizer).__name__
            raise ValueError(f"average needs SGD, Adam or SOAP, whose steps are noisy, got {name}")
        is_listed = isinstance(validation, tuple | list) and 1 <= len(validation) <= 4
        if isinstance(validation, numbers.Real):
            _arguments.positive("a share for validation", validation, below=1)
        elif validation is not None and not is_listed:
            raise TypeError(
                "validation must be (X, y), up to (X, y, sample_weight, mask), or a share of rows"
            )
        if validation is not None and self.validation_rows is not None:
            raise ValueError("a member takes validation or validation_rows, got both")
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs a checkpoint to resume from, got none")
        return checked

    def check_chunks(
        self, chunks: Any, y: None, sample_weight: Any, mask: Any, networks: int, has_ranks: bool
    ) -> None:
        if callable(chunks) and not isinstance(chunks, Iterable):
            raise TypeError(
                "X must be an array or an iterable of chunks, got a function: call it for one "
                "epoch, or for more pass an object whose __iter__ calls it"
            )
        if hasattr(chunks, "shape") or not isinstance(chunks, Iterable):
            raise TypeError("y must be given, unless X is an iterable of (X, y) chunks")
        if isinstance(chunks, Iterator) and self.epochs > 1:
            raise TypeError(
                "X must give its chunks again in each epoch, got an iterator, which is spent after "
                "one: pass a list, or an object whose __iter__ starts afresh"
            )
        if isinstance(chunks, Iterator) and networks > 1:
            raise TypeError(
                "X must give its chunks to each member, got an iterator, which is spent after "
                "one: pass a list, or an object whose __iter__ starts afresh"
            )
        needs_all_rows = {
            "a share for validation": bool(self.validation_share),
            "rows": self.rows is not None,
            "validation_rows": self.validation_rows is not None,
            type(self.optimizer).__name__: not self.takes_steps,
            "batch_size=None": self.batch_size is None,
            "sample_weight": sample_weight is not None,
            "mask": mask is not None,
            "class_weight='balanced'": isinstance(self.class_weight, str),
            "comm": has_ranks,
        }
        for name in (name for name, used in needs_all_rows.items() if used):
            raise ValueError(f"{name} needs arrays X and y, got chunks")

    def refuse_batches(self, count: int) -> None:
        """For a line search on so many rows."""
        if self.batch_size_for(count) < count:
            raise ValueError(
                f"batch_size={self.batch_size} would have no effect, since "
                f"{type(self.optimizer).__name__} takes all {count} rows at once: leave it out"
            )

    def common_to_ranks(self) -> dict[str, Any]:
        """If these differed, ranks would drift apart, or some would wait for ever."""
        return self.deciding_the_result() | {
            "epochs": self.epochs,
            "patience": self.patience,
            "loss": getattr(self.loss, "name", self.loss),
            "restart": bool(self.restart),
            "validation": self.validation_share or self.validation is not None,
            "class_weight": self.class_weight is not None,
        }

    def deciding_the_result(self) -> dict[str, Any]:
        """As plain data, those that must be the same for a checkpoint to be resumed."""
        optimizer = self.optimizer
        record: dict[str, Any] = {"optimizer": type(optimizer).__name__, "l2": self.l2}
        record["metric"] = self.metric_name
        for name in (field.name for field in fields(optimizer)):
            if callable(value := getattr(optimizer, name)):
                record[name] = f"the schedule {coarse_digest(value)}"
            else:
                record[name] = None if value is None else float(value)
        if not self.takes_steps:
            return record
        return record | {
            "batch_size": self.batch_size,
            "average": self.average or None,
            "shuffle": bool(self.shuffle),
            "dropout": list(self.dropout),
        }


def check_optimizer_and_callback(optimizer: object, callback: object) -> None:
    if not isinstance(optimizer, Optimizer | QuasiNewton):
        raise TypeError(
            f"optimizer must be fastbp's SGD, Adam, AdamW, SOAP, LBFGS or BFGS, got {optimizer!r}"
        )
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the history, got {callback!r}")


def dropout_rates(given: float | Sequence[float], hidden: int) -> tuple[float, ...]:
    """One for each hidden layer, or none if all are zero."""
    if not isinstance(given, Iterable):
        rate = _arguments.non_negative("dropout", given, below=1)
        if rate and not hidden:
            raise ValueError(
                f"dropout={rate} would have no effect: no hidden layer has an activation"
            )
        return (rate,) * hidden if rate else ()
    rates = tuple(_arguments.non_negative("dropout", rate, below=1) for rate in given)
    if len(rates) != hidden:
        raise ValueError(
            f"dropout must be one rate, or one for each of the {hidden} hidden layers, "
            f"got {len(rates)}"
        )
    return rates if any(rates) else ()
