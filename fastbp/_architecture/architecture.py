"""A network as users describe it, the plan that follows, and its initial weights."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import on_host
from fastbp_kernels.forks import cached_property
from fastbp_kernels.formulas import activations, losses, rows
from fastbp_kernels.formulas.activations import ACTIVATIONS, ELEMENTWISE, IDENTITY
from fastbp_kernels.graph.layers import Constants, LayerEntry
from fastbp_kernels.graph.plan import Plan

from .. import _arguments
from .._data.columns import Columns, Names, names_side_by_side
from .._formulas import Activation, CrossEntropy, Huber, Loss, Quantile
from .._row_functions import RowLoss
from .blocks import Block, Dense, Scaled, checked_width
from .encodings import SideBySide
from .formula_block import Formula

MAX_LAYERS, MAX_PARAMETERS = 1024, 1 << 31
FLOATS = "float32", "float64"

ActivationLike: TypeAlias = str | Activation
LossLike: TypeAlias = str | CrossEntropy | Huber | Quantile | Loss | RowLoss
Frozen: TypeAlias = int | tuple[str, ...]
"""What does not learn: so many of the layers after the input, or the parameters of these names."""
LayerLike: TypeAlias = int | Block | Sequence[int | Block]
"""Once it is checked, a list of first layers is a tuple."""


@dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerLike, ...]
    hidden: tuple[ActivationLike, ...]
    """One for each hidden layer that has an activation."""
    loss: LossLike
    output: ActivationLike
    dtype: str
    constants: Constants = ()

    @classmethod
    def checked(
        cls,
        layers: Iterable[LayerLike],
        activation: ActivationLike | Sequence[ActivationLike],
        loss: LossLike,
        output: ActivationLike | None,
        dtype: DTypeLike,
        constants: Mapping[str, float] | None = None,
    ) -> Self:
        """It may end in a hidden layer, as a part of a network does. See `check_whole`."""
        entries = _entries(layers)
        if isinstance(activation, str) or not isinstance(activation, Iterable):
            activation_for("activation", activation)
            activation = [activation] * _count_activations(entries, _places(entries))
        hidden = tuple(activation)
        _check_count(entries, _places(entries, len(hidden)), hidden)
        if output is None:
            built_in = None if isinstance(loss, RowLoss) else _termwise(loss).built_in
            output = built_in.name if built_in else "identity"
        name = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
        name = _arguments.one_of("dtype", name, FLOATS)
        architecture = cls(entries, hidden, loss, output, name, _constants(constants, name))
        if (size := architecture.plan.size) > MAX_PARAMETERS:
            raise ValueError(
                f"layers must give at most {MAX_PARAMETERS:,} parameters, got {size:,}"
            )
        return architecture

    def check_whole(self) -> Self:
        _check_place(self.layers[-1], len(self.layers) - 1, "last")
        _check_count(self.layers, _places(self.layers), self.hidden)
        return self

    @property
    def places(self) -> list[str]:
        return _places(self.layers, len(self.hidden))

    @cached_property
    def plan(self) -> Plan:
        blocks, hidden = list(map(_block, self.layers)), iter(self.hidden)
        if isinstance(blocks[-1], Scaled) and self.loss == "gaussian":
            blocks[-1] = blocks[-1]._with_log_variances()
        multiplies = False
        if isinstance(blocks[-1], Scaled) and self._output() is activations.EXP:
            blocks[-1], multiplies = blocks[-1]._as_factors(), True
        entries = []
        for block, place in zip(blocks, self.places, strict=True):
            if place == "last":
                entries.append(LayerEntry(block, self._output(), is_output=True))
            elif place == "output":
                entries.append(LayerEntry(block, is_output=True))
            elif _takes_activation(block, place):
                entries.append(LayerEntry(block, activation_for("activation", next(hidden))))
            else:
                entries.append(LayerEntry(block))
        if not (
            multiplies or isinstance(blocks[-1], Dense | Formula) or self._output() is IDENTITY
        ):
            raise ValueError(
                f"{self.layers[-1]!r} as the last layer needs the identity or exp as output, got "
                f"{self.output!r}: end in a width, or choose a loss for regression"
            )
        n_in, dtype = blocks[0]._n_in, np.dtype(self.dtype)
        plan = Plan(n_in, tuple(entries), losses.UPSTREAM, dtype, constants=self.constants)
        return replace(plan, loss=loss_for(plan, self.loss))

    def plan_with(self, frozen: Frozen) -> Plan:
        if isinstance(frozen, tuple):
            return replace(self.plan, frozen_slots=frozenset(frozen))
        # A plan counts the input's own block too, which freezes with the first layer.
        return replace(self.plan, frozen=frozen + 1) if frozen else self.plan

    def checked_frozen(self, given: object) -> Frozen:
        """From a count of layers, or from names of parameters."""
        if not isinstance(given, Iterable):
            if (count := _arguments.whole("frozen", given, 0)) >= len(self.layers):
                most = len(self.layers) - 1
                raise rows.OutOfRange(
                    f"frozen must be at most {most}, the layers after the input, got {count}"
                )
            return count
        names = {given} if isinstance(given, str) else set(given)
        for name in names:
            _arguments.one_of("each name in frozen", name, self.plan.learning)
        return tuple(name for name in self.plan.learning if name in names) or 0

    def frozen_names(self, frozen: object) -> list[str]:
        learning = self.plan_with(self.checked_frozen(frozen)).learning
        return [name for name in self.plan.learning if name not in learning]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.checked, self.arguments

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What `checked` takes."""
        layers = [list(entry) if isinstance(entry, tuple) else entry for entry in self.layers]
        return layers, list(self.hidden), self.loss, self.output, self.dtype, dict(self.constants)

    @property
    def columns(self) -> Columns:
        """The names that the first and the last block have from data frames."""
        return Columns(_names(_block(self.layers[0])), _names(_block(self.layers[-1])))

    @property
    def formulas(self) -> list[tuple[int, Formula, tuple[int, int | None]]]:
        """Each `Formula`'s place in `layers`, itself, and the sizes for which it is traced."""
        first, *others = self.layers
        parts = first if isinstance(first, tuple) else (first,)
        return [(0, part, (part._n_in, None)) for part in parts if isinstance(part, Formula)] + [
            (place, entry, (self.plan.n_in, self.plan.widths[place - 1]))
            for place, entry in enumerate(others, 1)
            if isinstance(entry, Formula)
        ]

    def part(self, start: int, stop: int) -> Self:
        """Of `layers[1:][start:stop]`, which takes what the entry before them gives."""
        for place, formula, sizes in self.formulas:
            if 0 < start < place <= stop and formula.traced(*sizes).reads_inputs:
                raise ValueError(
                    f"{formula!r} reads row.x, so a slice that has it must start at 0, got {start}"
                )
        first = self.plan.widths[start] if start else self.layers[0]
        constants = dict(self.constants)
        layers = (first, *self.layers[1 + start : 1 + stop])
        taken = list(map(_takes_activation, self.layers, self.places))
        hidden = list(self.hidden[sum(taken[: 1 + start]) : sum(taken[: 1 + stop])])
        if 1 + stop == len(self.layers):
            loss = self.loss
            if start and _reads_inputs(self.plan.loss):  # This part's inputs are other ones.
                loss = "cross_entropy" if self.output == "softmax" else "squared_error"
            return self.checked(layers, hidden, loss, self.output, self.dtype, constants)
        output = hidden.pop() if isinstance(layers[-1], int) and taken[stop] else "identity"
        return self.checked(layers, hidden, "squared_error", output, self.dtype, constants)

    def _output(self) -> activations.ActivationFormula:
        if isinstance(self.loss, RowLoss):
            return activation_for("output", self.output, ACTIVATIONS)
        loss = _termwise(self.loss)
        argument = f"output for the {loss.name} loss"
        if loss.built_in:
            return _arguments.choice(argument, self.output, {loss.built_in.name: loss.built_in})
        return activation_for(argument, self.output)


def loss_for(
    plan: Plan, given: LossLike | losses.TermwiseLoss
) -> losses.TermwiseLoss | rows.RowwiseLoss:
    """The loss as backends take it, if it suits the plan's output."""
    if isinstance(given, losses.TermwiseLoss):  # The estimators bring scikit-learn's own.
        return given
    if isinstance(given, RowLoss):
        return given.formula(plan.n_in, plan.n_out)
    loss = _termwise(given)
    if loss.built_in and loss.built_in is not plan.output:
        raise ValueError(
            f"the {loss.name} loss needs the output {loss.built_in.name!r}, but the network's is "
            f"{plan.output.name!r}"
        )
    if plan.n_out % loss.parts:
        raise ValueError(
            f"the {loss.name} loss needs a mean and a log variance for each target, so an even "
            f"number of outputs, got {plan.n_out}"
        )
    return loss


def initial_parameters(plan: Plan, random: np.random.Generator) -> Array:
    theta = np.empty(plan.size, plan.dtype)
    for slot in plan.slots.values():
        values = theta[slot.start : slot.stop]
        slot.initialise(random, values)
        if slot.transposed:  # A seed gives the same weights however they lie.
            slot.view(theta)[...] = values.reshape(slot.shape)
    return theta


def activation_for(
    argument: str, given: object, named: dict[str, activations.ActivationFormula] = ELEMENTWISE
) -> activations.ActivationFormula:
    if isinstance(given, Activation):
        return given.formula
    return _arguments.choice(argument, given, named)


def _termwise(given: object) -> losses.TermwiseLoss:
    if isinstance(given, CrossEntropy | Huber | Quantile | Loss):
        return given.formula
    if callable(given):
        raise ValueError(
            f"loss must be a name or a loss, got {given!r}: wrap it in Loss or RowLoss"
        )
    return _arguments.choice("loss", given, losses.LOSSES)


def _reads_inputs(loss: losses.TermwiseLoss | rows.RowwiseLoss) -> bool:
    """Whether it is known to read X, or a derivative by X."""
    return (
        isinstance(loss, rows.RowwiseLoss)
        and loss.formula is not None
        and loss.formula.reads_inputs
    )


def _block(entry: LayerLike) -> Block:
    if isinstance(entry, Sequence):
        return SideBySide(tuple(map(_block, entry)))
    return entry if isinstance(entry, Block) else Dense(entry)


def _names(block: Block) -> Names:
    if isinstance(block, SideBySide):
        return names_side_by_side((_names(part), part._n_in) for part in block.parts)
    return block.names if isinstance(block, Scaled) else None


def _places(entries: Sequence[LayerLike], activations: int = 0) -> list[str]:
    """Each entry is "first", "hidden" or "last", or the dense "output" before last formulas.

    A slice that ends in a hidden formula has no such output, as its number of `activations` shows.
    """
    ends_whole = "last" in _block(entries[-1]).places or "hidden" not in _block(entries[-1]).places
    places = ["first", *["hidden"] * (len(entries) - 2), "last" if ends_whole else "hidden"]
    others = (i for i, entry in enumerate(entries) if not isinstance(entry, Formula))
    index = max(others, default=0)
    is_dense = places[index] == "hidden" and isinstance(entries[index], int)
    if is_dense and activations != _count_activations(entries, places):
        places[index] = "output"
    return places


def _count_activations(entries: Sequence[LayerLike], places: Sequence[str]) -> int:
    return sum(map(_takes_activation, entries, places))


def _check_count(entries: Sequence[LayerLike], places: Sequence[str], hidden: Sized) -> None:
    if len(hidden) != (count := _count_activations(entries, places)):
        raise ValueError(
            f"activation must be one name, or one for each of the {count} hidden "
            f"layers that have one, got {len(hidden)}"
        )


def _takes_activation(entry: LayerLike, place: str) -> bool:
    return place == "hidden" and _block(entry).has_activation


def _check_place(entry: LayerLike, index: int, place: str) -> None:
    if place not in (allowed := _block(entry).places):
        raise ValueError(
            f"{entry!r} must be a {' or '.join(allowed)} layer, but as layers[{index}] it is "
            f"a {place} one"
        )


def _single(entry: object, is_first: bool) -> int | Block:
    if is_first and isinstance(entry, Scaled):
        return entry._as_first()
    if isinstance(entry, list | tuple):
        raise TypeError(f"only layers[0] may be a list, and with no list in it, got {entry!r}")
    if isinstance(entry, type) and issubclass(entry, Block):
        raise TypeError(f"layers must hold blocks, got the class {entry.__name__}: call it")
    return entry if isinstance(entry, Block) else checked_width("each width in layers", entry)


def _parts(entries: Sequence[object]) -> tuple[int | Block, ...]:
    parts = tuple(_single(entry, is_first=True) for entry in entries)
    if not parts:
        raise ValueError("layers[0] must have at least one block or width, got an empty list")
    for part in parts:
        _check_place(part, 0, "first")
    return parts


def _entries(layers: Iterable[LayerLike]) -> tuple[LayerLike, ...]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of widths, got {layers!r}")
    entries = tuple(
        _parts(entry)
        if isinstance(entry, list | tuple) and index == 0
        else _single(entry, not index)
        for index, entry in enumerate(layers)
    )
    if len(entries) < 2:
        raise ValueError(f"layers must have an input and an output width, got {list(entries)}")
    if len(entries) > MAX_LAYERS:
        raise ValueError(f"layers must have at most {MAX_LAYERS:,} widths, got {len(entries):,}")
    for index, (entry, place) in enumerate(zip(entries, _places(entries), strict=True)):
        _check_place(entry, index, "last" if place == "output" else place)
    return entries


@np.errstate(over="ignore")
def _constants(given: Mapping[str, float] | None, dtype: str) -> Constants:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise TypeError(f"constants must map names to first values, got {given!r}")
    for name, value in given.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"constants must have names such as 'nu' or 'k_1', got {name!r}")
        number = np.asarray(on_host(value))
        is_number = number.ndim == 0 and number.dtype.kind in "iuf"
        if not (is_number and np.isfinite(number.astype(dtype))):
            raise ValueError(
                f"constants[{name!r}] must be one number that is finite in {dtype}, got {value!r}"
            )
    return tuple((name, float(value)) for name, value in given.items())
