"""Everything that an engine needs to know of a network, except the values of its parameters."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from ..aliases import Array, DType
from ..forks import cached_property
from ..formulas.activations import IDENTITY, ActivationFormula
from ..formulas.losses import TermwiseLoss
from ..formulas.rows import RowwiseLoss
from ..formulas.updates import THETA, Stage
from .indexing import Category, Corners
from .layers import Constants, ForwardPass, LayerEntry
from .nodes import Lookup
from .slots import Role, Slot, laid_out, merged_ranges

EXACT_IN_FLOAT32 = 1 << 24

USUAL_NONZEROS = 64
"""The nonzeros that a row of a sparse X is assumed to have. It affects only the scheduling."""


class Query(NamedTuple):
    """What a prediction gives. By default that is the output layer's A."""

    logits: bool = False
    """Whether to leave out the output's activation."""
    reverse: range = range(0)
    """If not empty, the prediction is the gradients by X of these outputs, instead of A."""
    forward: range = range(0)
    """If not empty, the prediction is differentiated once more, by each of these columns of X."""


@dataclass(frozen=True)
class Plan:
    n_in: int
    entries: tuple[LayerEntry, ...]
    """One for each of the network's `layers`, the input's included."""
    loss: TermwiseLoss | RowwiseLoss
    dtype: DType
    dropout: tuple[float, ...] = ()
    """In training, the rate for each hidden layer that has an activation."""
    frozen: int = 0
    """How many of the first entries do not learn."""
    frozen_slots: frozenset[str] = frozenset()
    """The names of any others that do not learn."""
    query: Query = Query()  # noqa: RUF009
    sparse: bool = False
    """Whether X is `SparseRows`, of which only the nonzeros are read."""
    transposes: bool = True
    """Whether a first W of very many columns is column-major, as a sparse X needs it."""
    constants: Constants = ()
    forward_only: bool = False
    """Whether the graph of a gradient stops at the loss, so that the gradient is left at zero."""

    def __hash__(self) -> int:
        return self._hash

    @property
    def output(self) -> ActivationFormula:
        return self.entries[-1].activation if self.entries[-1].is_output else IDENTITY

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each entry's output."""
        return self._outline.widths

    @cached_property
    def n_out(self) -> int:
        return self.widths[-1]

    @cached_property
    def prediction_width(self) -> int:
        _, reverse, forward = self.query
        return (len(reverse) * self.n_in or self.n_out) * max(1, len(forward))

    @property
    def slots(self) -> dict[str, Slot]:
        """The slots in the order of use. The flat vector has them by role, W before b."""
        return self._outline.slots

    @cached_property
    def size(self) -> int:
        return sum(slot.size for slot in self.slots.values())

    @cached_property
    def learning(self) -> dict[str, Slot]:
        """The slots that training changes. The others' gradient is zero."""
        slots = self.slots.values()
        thawed = (s for s in slots if s.layer >= self.frozen and s.name not in self.frozen_slots)
        return {slot.name: slot for slot in thawed if slot.role != Role.FIXED}

    @cached_property
    def matrices(self) -> list[Slot]:
        """The dense layers' W."""
        return [slot for name, slot in self.slots.items() if name.startswith("weights.")]

    @property
    def lookups(self) -> list[Lookup]:
        """The lookups of the forward pass."""
        return self._outline.lookups

    @property
    def tables(self) -> list[Slot]:
        """The slots that lookups read."""
        return [self.slots[node.table] for node in self.lookups]

    @property
    def looked_up(self) -> int:
        """About how many numbers a row takes from tables."""
        return sum(_rows_looked_up(node) * node.outputs[0].width for node in self.lookups)

    @cached_property
    def row_dtype(self) -> DType:
        """The dtype that X may be converted to. Very large category numbers need float64."""
        counts = [
            node.indexing.count for node in self.lookups if isinstance(node.indexing, Category)
        ]
        return np.dtype(np.float64) if max(counts, default=0) > EXACT_IN_FLOAT32 else self.dtype

    def weights(self, flat: Array) -> list[Array]:
        return [W.view(flat) for W in self.matrices]

    def biases(self, flat: Array) -> list[Array]:
        return [b.view(flat) for name, b in self.slots.items() if name.startswith("biases.")]

    def others(self, flat: Array) -> dict[str, Array]:
        """Views of the parameters that can learn, other than the dense layers' W and b."""
        slots = [slot for slot in self.slots.values() if slot.role != Role.FIXED]
        views = {slot.name: slot.view(flat) for slot in slots if slot.name.startswith("layers.")}
        # A constant's view has no axes, so that it reads and formats as a number does.
        constants = [slot for slot in slots if slot.name.startswith("constants.")]
        return views | {slot.name: slot.view(flat).reshape(()) for slot in constants}

    def by_rows(self, flat: Array) -> Array:
        """Flat vectors along the last axis, with every matrix row-major, as in files."""
        return self._transposing(flat, lambda slot: slot.shape[::-1])

    def as_laid_out(self, flat: Array) -> Array:
        """The inverse of `by_rows`."""
        return self._transposing(flat, lambda slot: slot.shape)

    def _transposing(self, flat: Array, present: Callable[[Slot], tuple[int, ...]]) -> Array:
        for slot in (slot for slot in self.slots.values() if slot.transposed):
            part, leading = np.s_[..., slot.start : slot.stop], flat.shape[:-1]
            matrices, flat = flat[part].reshape(*leading, *present(slot)), flat.copy()
            flat[part] = matrices.swapaxes(-1, -2).reshape(*leading, slot.size)
        return flat

    def ranges(self, stage: Stage) -> tuple[range, ...]:
        """The parts of the flat vectors that a stage of the update works on."""
        if stage.slots is not None:
            return merged_ranges(self.slots[name] for name in stage.slots)
        if not (stage.weights_only or THETA in stage.writes):
            return (range(self.size),)
        slots = self.learning.values()
        return merged_ranges(s for s in slots if s.role == Role.PENALISED or not stage.weights_only)

    @cached_property
    def _outline(self) -> "Outline":
        return _outline(self.n_in, self.entries, self.sparse, self.transposes, self.constants)

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))


class Outline(NamedTuple):
    """What building the forward pass reveals. `Plan` has a property for each field."""

    widths: tuple[int, ...]
    slots: dict[str, Slot]
    lookups: list[Lookup]


@functools.lru_cache(maxsize=64)
def _outline(
    n_in: int, entries: tuple[LayerEntry, ...], sparse: bool, transposes: bool, constants: Constants
) -> Outline:
    network = ForwardPass(n_in, entries, sparse=sparse, constants=constants)
    slots = [slot if transposes else replace(slot, transposed=False) for slot in network.slots]
    lookups = [node for node in network.graph.nodes if isinstance(node, Lookup)]
    return Outline(tuple(A.width for A in network.As), laid_out(slots), lookups)


def _rows_looked_up(node: Lookup) -> int:
    if isinstance(node.indexing, Corners):
        return 1 << node.indexing.grid.n_in
    return 1 if isinstance(node.indexing, Category) else USUAL_NONZEROS
