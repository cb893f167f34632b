"""X, y and the weights of the rows, checked against one another and against the loss."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.backend import ArrayBackend, on_host
from fastbp_kernels.engine import Rows
from fastbp_kernels.formulas.activations import SOFTMAX
from fastbp_kernels.formulas.losses import LOSSES, UPSTREAM
from fastbp_kernels.formulas.rows import OutOfRange, RowwiseLoss
from fastbp_kernels.graph.plan import Plan

from .. import _arguments
from .._ranks import ALONE, Ranks
from . import inputs as _inputs
from .lazy import Lazy, as_column, pieces

ClassWeight: TypeAlias = Mapping[int, float] | Sequence[float] | str | None


class Given(NamedTuple):
    """As the user passed them. With no y, X may be an iterable of chunks."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    mask: Any = None


class Observations(NamedTuple):
    """This process's rows. The numbers are of every process's."""

    rows: Rows
    total: int
    total_weight: float
    weight_divisor: float = 1.0
    """What the weights have been divided by."""
    indices: Array | None = None
    """On the host, those of the rows that count, if not all do."""
    y_is_vector: bool = False
    """Whether the user gave y with one axis. Here it has two."""
    is_read_only: bool = False
    """Whether no callback can edit X."""

    @property
    def positive_weight(self) -> float:
        if self.total_weight == 0:
            raise ValueError("sample_weight must have a positive sum to take a mean, got all zeros")
        return self.total_weight


def shaped_rows(plan: Plan, backend: ArrayBackend, given: Given, ranks: Ranks = ALONE) -> Rows:
    """The arrays, if their shapes suit one another and the loss. `observe` checks their values."""
    X = _inputs.matrix("X", given.X, backend, plan.n_in, least=ranks.size == 1)
    y, weights, mask = _targets(plan, given.y, backend, len(X)), None, None
    if given.mask is not None:
        mask = _mask(plan, given.mask, backend, len(X))
    if given.sample_weight is not None:
        weights = as_column(
            _inputs.shaped("sample_weight", given.sample_weight, backend, (len(X),))
        )
    return Rows(X, y, weights, mask)


def observe(
    plan: Plan,
    backend: ArrayBackend,
    rows: Rows,
    class_weight: ClassWeight = None,
    ranks: Ranks = ALONE,
) -> Observations:
    """Check the values of the targets, the mask and the weights, and add the weights up."""
    count, weights = len(rows.X), rows.weights
    if rows.mask is not None:
        if class_weight is not None:
            _refuse_mask("class_weight")
        if rows.mask.dtype.kind != "b":
            expected = "hold True and False, or 1 and 0"
            _inputs.largest_within("mask", rows.mask, 1, expected, whole=True)
    _check_range(plan, rows)
    if weights is not None:
        _inputs.largest_within("sample_weight", weights, math.inf, "be finite and not negative")
    if ranks.size > 1:
        ranks.insist_on("settings", {"class_weight": class_weight is not None})
    by_class = None if class_weight is None else _class_weights(plan, class_weight)
    if not (total := sum(ranks.gather(count))):
        raise ValueError("X must not be empty, got no rows on any rank")
    if class_weight is None and not any(ranks.gather(weights is not None)):
        return Observations(rows, total, total)

    weights = np.ones((count, 1), np.float32) if weights is None else weights
    if class_weight is not None:
        weights = _weighted_by_class(plan, backend, rows.y, weights, by_class, ranks)
    heaviest = max(
        ranks.gather(max((float(piece.max()) for _, piece in pieces(weights)), default=0))
    )
    if (divisor := weight_divisor(heaviest)) != 1:
        weights = _whole(backend, weights) / divisor
    weight = sum(ranks.gather(total_weight(weights)))
    return Observations(rows._replace(weights=weights), total, weight, divisor)


def weight_divisor(heaviest: float) -> float:
    """Only the weights' ratios matter to the sums, and in float32 extreme ones would be lost."""
    return 1.0 if heaviest == 0 or 1e-6 < heaviest < 1e6 else heaviest


def total_weight(weights: Array) -> float:
    return sum(float(piece.sum(dtype=np.float64)) for _, piece in pieces(weights))


def row_indices(argument: str, given: Any, count: int) -> Array:
    """From numbers below `count`, or from a boolean for each row."""
    indices = np.asarray(given)
    if indices.ndim != 1:
        raise ValueError(f"{argument} must have a list of row numbers for each member")
    if indices.dtype.kind == "b":
        if len(indices) != count:
            raise ValueError(f"{argument} must have {count} booleans, got {len(indices)}")
        indices = np.flatnonzero(indices)
    if not len(indices):
        raise ValueError(f"{argument} must pick at least one row, got none")
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{argument} must hold integers or booleans, got {indices.dtype}")
    for extreme in (indices.min(), indices.max()):
        if not 0 <= extreme < count:
            raise ValueError(f"{argument} must be from 0 to {count - 1}, got {extreme}")
    # The kernels trust these, so they are a copy that no callback can change.
    return np.array(indices, np.int64)


def split(plan: Plan, rows: Rows, indices: Array, share: float, seed: int) -> tuple[Array, Array]:
    """Those of the indices to train on and those to hold out, with each class in proportion."""
    count, random = len(rows.X), np.random.default_rng(seed)
    is_given, is_held = np.zeros((2, count), bool)
    is_given[indices] = True
    classes = [np.flatnonzero(is_given)]
    if has_classes(plan) and len(indices):
        labels = class_labels(plan, np.asarray(on_host(rows.y)))[classes[0], 0]
        # NumPy sorts small integers in linear time.
        labels = labels.astype(np.min_scalar_type(plan.n_out))
        in_order = classes[0][np.argsort(labels, kind="stable")]
        classes = np.split(in_order, np.cumsum(np.bincount(labels))[:-1])
    # Rounding the running total keeps the whole share exact, however small the classes are.
    totals = np.floor(np.cumsum([len(members) for members in classes]) * share + 0.5)
    for members, due in zip(classes, np.diff(totals, prepend=0), strict=True):
        if held := min(int(due), max(0, len(members) - 1)):  # Each class keeps a row to train on.
            is_held[random.choice(members, held, replace=False, shuffle=False)] = True
    goes = is_held[indices]  # A row that is repeated stays on one side.
    return indices[~goes], indices[goes]


def has_classes(plan: Plan) -> bool:
    return plan.loss.takes_labels or (plan.loss is LOSSES["logistic"] and plan.n_out == 1)


def class_labels(plan: Plan, values: Array) -> Array:
    """From a classifier's outputs or targets: one column of labels, or one for each logistic."""
    if plan.output is not SOFTMAX:
        return values > 0.5
    return values if values.shape[1] == 1 else values.argmax(axis=1, keepdims=True)


def selected(
    plan: Plan,
    backend: ArrayBackend,
    whole: Observations,
    indices: Array,
    balanced: bool,
    ranks: Ranks,
) -> Observations:
    """Some of this process's rows, with no copy of X. `balanced` weighs their classes equally."""
    rows, weight, count = whole.rows, float(len(indices)), len(whole.rows.X)
    if balanced or rows.weights is not None:
        weights = np.ones((count, 1)) if rows.weights is None else rows.weights
        own = _whole(backend, weights)[indices]
        if balanced:
            y = np.asarray(backend.to_host(rows.y))[indices]
            own = _weighted_by_class(plan, backend, y, own, None, ranks)
            rows = rows._replace(weights=np.zeros((count, 1), plan.dtype))
            rows.weights[indices] = own
        weight = float(own.sum())
    total, weight = sum(ranks.gather(len(indices))), sum(ranks.gather(weight))
    return whole._replace(rows=rows, total=total, total_weight=weight, indices=indices)


def refuse_bad_rows(plan: Plan, rows: Rows, note: str = "") -> None:
    """Raise if X is bad, or a known target is not finite. `note` follows their names."""
    _inputs.refuse_bad_features(plan, rows.X, "X" + note)
    if rows.y is not None:
        name = "dA" if plan.loss is UPSTREAM else "y"
        _inputs.refuse_non_finite(plan.dtype, **{name + note: _known_targets(rows)})


def _targets(plan: Plan, given: object, backend: ArrayBackend, count: int) -> Array | None:
    if isinstance(loss := plan.loss, RowwiseLoss):
        return _row_targets(loss, given, backend, count)
    if loss is UPSTREAM:
        return _inputs.shaped("dA", given, backend, (count, plan.n_out))
    if given is None:
        raise TypeError(f"y must be given for the {loss.name} loss")
    width, y = plan.n_out // loss.parts, _inputs.real_array("y", given, backend)
    if loss.takes_labels and width == 1:
        raise ValueError(
            f"the {loss.name} loss needs an output for each class, got 1, whose softmax is always "
            "1: for two classes, use loss='logistic' or two outputs"
        )
    takes_column = width == 1 or loss.takes_labels
    if y.shape != (count, width) and not (takes_column and y.shape in ((count,), (count, 1))):
        also = f" or ({count},)" if takes_column else ""
        raise ValueError(f"y must have shape ({count}, {width}){also}, got {y.shape}")
    return as_column(y) if y.ndim == 1 else y


def _row_targets(
    loss: RowwiseLoss, given: object, backend: ArrayBackend, count: int
) -> Array | None:
    """y may have any columns, so long as the loss reads none beyond them."""
    y = None if given is None else _inputs.real_array("y", given, backend)
    if y is not None and (y.ndim not in (1, 2) or len(y) != count):
        raise ValueError(f"y must have shape ({count}, n) or ({count},), got {y.shape}")
    width = 0 if y is None else math.prod(y.shape[1:])
    if (read := loss.traced(width).targets_read) > width:
        found = "there is no y" if y is None else f"y has shape {y.shape}"
        raise OutOfRange(f"the loss {loss.name!r} reads row.y[{read - 1}], but {found}")
    return None if y is None or not width else as_column(y) if y.ndim == 1 else y


def _refuse_mask(used: str) -> NoReturn:
    raise ValueError(
        f"mask needs a term for each target, but {used} works on whole rows: to leave a row out, "
        "give it any finite target and a sample_weight of 0"
    )


def _mask(plan: Plan, given: object, backend: ArrayBackend, count: int) -> Array:
    if isinstance(loss := plan.loss, RowwiseLoss) or loss.takes_labels:
        _refuse_mask(f"the {loss.name} loss")
    mask, shape = _inputs.real_array("mask", given, backend), (count, plan.n_out // loss.parts)
    if mask.shape != shape and (*mask.shape, 1) != shape:
        raise ValueError(f"mask must have shape {shape}, got {mask.shape}")
    return as_column(mask) if mask.ndim == 1 else mask


def _check_range(plan: Plan, rows: Rows) -> None:
    loss = plan.loss
    if loss.takes_labels and rows.y.shape[1] != plan.n_out:
        expected = f"hold class labels, whole numbers from 0 to {plan.n_out - 1}"
        _inputs.largest_within("y", rows.y, plan.n_out - 1, expected, whole=True)
    elif (most := loss.largest_target) is not None:
        expected = f"be {'in [0, 1]' if most == 1 else 'finite and not negative'}"
        _inputs.largest_within(
            "y", _known_targets(rows), most, f"{expected} for the {loss.name} loss"
        )
    last: Any = plan.entries[-1].block
    if getattr(last, "constant", ()) and not isinstance(loss, RowwiseLoss):
        _refuse_varying(rows, last.constant, np.array(last.mean, plan.dtype))


@np.errstate(over="ignore")
def _refuse_varying(rows: Rows, constant: tuple[int, ...], means: Array) -> None:
    """Raise if y varies in a column for which a last `Scaled` can give only one value."""
    columns = [column for column in constant if column < rows.y.shape[1]]
    for first_row, piece in pieces(rows.y):
        y = on_host(piece)[:, columns]
        dtype = y.dtype if y.dtype == np.float32 else means.dtype  # The coarser of the two.
        differs = (y.astype(dtype) != means[columns].astype(dtype)) & np.isfinite(y)
        if rows.mask is not None:
            differs &= on_host(rows.mask[first_row : first_row + len(y)])[:, columns] != 0
        for row, place in np.argwhere(differs)[:1]:
            raise ValueError(
                f"y has {y[row, place]} at row {first_row + row}, column {columns[place]}, but the "
                f"last Scaled was made from data that has only {means[columns[place]]} there, and "
                "predicts that: make it from data in which the column varies"
            )


def _known_targets(rows: Rows) -> AnyArray:
    """y as its checks should see it: on the host if it has a mask, and 0 wherever that hides it."""
    if rows.mask is None:
        return rows.y

    def read(index: slice) -> Array:
        return np.where(on_host(rows.mask[index]), on_host(rows.y[index]), 0)

    return Lazy(read, rows.y.shape, rows.y.dtype)


def _class_count(plan: Plan) -> int:
    if has_classes(plan):
        return plan.n_out if plan.loss.takes_labels else 2
    raise ValueError(
        "class_weight needs the cross_entropy loss, or the logistic loss with one output, got "
        f"{plan.loss.name} with {plan.n_out}"
    )


def by_label(class_weight: Any) -> Any:
    """A pandas Series as the mapping that it is. Anything else is passed through."""
    if not hasattr(class_weight, "to_dict"):
        return class_weight
    if len(mapping := class_weight.to_dict()) != len(class_weight):
        raise ValueError("class_weight must have one weight for each label, got a repeated label")
    return mapping


def _class_weights(plan: Plan, given: ClassWeight) -> Array | None:
    """One for each class, or None if they are to be balanced."""
    classes = _class_count(plan)
    if isinstance(given, str):
        _arguments.one_of("class_weight", given, ["balanced"])
        return None
    if isinstance(given := by_label(given), Mapping):
        if unknown := [label for label in given if label not in range(classes)]:
            raise ValueError(
                f"class_weight must have labels from 0 to {classes - 1}, got {unknown[0]!r}"
            )
        given = [given.get(label, 1) for label in range(classes)]
    weights = _inputs.shaped("class_weight", given, NumpyBackend(), (classes,))
    _inputs.largest_within("class_weight", weights, math.inf, "be finite and not negative")
    return weights.astype(np.float64)


def _weighted_by_class(
    plan: Plan,
    backend: ArrayBackend,
    y: Array,
    weights: Array,
    by_class: Array | None,
    ranks: Ranks,
) -> Array:
    """A row whose target is a probability belongs to each class in part."""
    classes, y, weights = _class_count(plan), _whole(backend, y), _whole(backend, weights)[:, 0]
    labels = y[:, 0].astype(np.int64) if y.shape[1] != plan.n_out else None
    shares = np.hstack([1 - y, y]) if labels is None and y.shape[1] < classes else y
    if by_class is None:
        own = weights @ shares if labels is None else np.bincount(labels, weights, classes)
        totals = np.sum(ranks.gather(own), axis=0)
        by_class = (
            totals.sum() / max(1, int(np.count_nonzero(totals))) / np.where(totals, totals, 1)
        )
    return (weights * (shares @ by_class if labels is None else by_class[labels]))[:, None]


def _whole(backend: ArrayBackend, array: Array) -> Array:
    return np.asarray(backend.to_host(array), np.float64)
